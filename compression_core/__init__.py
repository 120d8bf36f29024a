"""What a task folder needs from the core. Importing this loads neither Paddle nor NumPy."""

from compression_core.errors import InputError
from compression_core.options import Options, option
from compression_core.script import folder_package, run_script
from compression_core.task import Feature, Head, Output, Split, Splits, Task

__all__ = [
    "Feature",
    "Head",
    "InputError",
    "Options",
    "Output",
    "Split",
    "Splits",
    "Task",
    "folder_package",
    "option",
    "run_script",
]
