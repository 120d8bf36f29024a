"""Make a fine-tuned BERT-like encoder smaller and faster. Each name is imported when it is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compression_core.errors import InputError
    from slimline.arguments import CompressionArguments, PdArgumentParser
    from slimline.live_vocabulary import cut_embeddings
    from slimline.task_scripts import compress
    from slimline.trainer import Trainer

__all__ = ["CompressionArguments", "InputError", "PdArgumentParser", "Trainer", "compress", "cut_embeddings"]

_WITHOUT_PADDLE = {
    "InputError": "compression_core.errors",
    "compress": "slimline.task_scripts",
    "cut_embeddings": "slimline.live_vocabulary",
}
_WITH_PADDLE = {
    "CompressionArguments": "slimline.arguments",
    "PdArgumentParser": "slimline.arguments",
    "Trainer": "slimline.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _WITH_PADDLE:
        from compression_core.machine import prepare_for_paddle
        from compression_core.options import usable_cores

        prepare_for_paddle(usable_cores())
    return getattr(importlib.import_module((_WITHOUT_PADDLE | _WITH_PADDLE)[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
