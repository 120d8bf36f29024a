"""Make a fine-tuned BERT-like encoder smaller and faster. Each name is imported when it is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compression_core.errors import InputError
    from slimline.api import compress
    from slimline.paddlenlp_compat.arguments import CompressionArguments, PdArgumentParser
    from slimline.paddlenlp_compat.trainer import Trainer
    from slimline.paddlenlp_compat.vocabulary import cut_embeddings

__all__ = ["CompressionArguments", "InputError", "PdArgumentParser", "Trainer", "compress", "cut_embeddings"]

_WITHOUT_PADDLE = {
    "InputError": "compression_core.errors",
    "compress": "slimline.api",
    "cut_embeddings": "slimline.paddlenlp_compat.vocabulary",
}
_WITH_PADDLE = {
    "CompressionArguments": "slimline.paddlenlp_compat.arguments",
    "PdArgumentParser": "slimline.paddlenlp_compat.arguments",
    "Trainer": "slimline.paddlenlp_compat.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _WITH_PADDLE:
        from compression_core.options import usable_cores
        from slimline.machine import prepare_for_paddle

        prepare_for_paddle(usable_cores())
    from slimline.console import show_messages

    show_messages()
    return getattr(importlib.import_module((_WITHOUT_PADDLE | _WITH_PADDLE)[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
