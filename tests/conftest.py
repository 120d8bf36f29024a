import gc
import os

from hypothesis import settings

from compression_core.options import usable_cores
from slimline.console import show_messages
from slimline.machine import prepare_for_paddle

# Each worker keeps to a core of its own, since threads that spin on a shared one slow everything.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: 2])
    os.environ["OMP_NUM_THREADS"] = str(usable_cores())
prepare_for_paddle(2)
show_messages()
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

LONG = ("test_resume.py", "test_distributed.py", "test_real_models.py", "test_paddlenlp_command.py")


def pytest_collection_modifyitems(items):
    """Start the long tests first, so that neither worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONG)


def pytest_collection_finish():
    """The frameworks are imported by now. Each full collection would walk through their objects again."""
    gc.freeze()
