"""Our own checkpoints, which `open_source` and `load_model` read like any other model."""

from __future__ import annotations

import json
import pickle
from dataclasses import asdict, replace
from pathlib import Path

from compression_core.errors import InputError
from compression_core.models.config import (
    CROSS_ENCODER_KEY,
    FORMAT_VERSION,
    network_settings,
    read_encoder_config,
    read_json,
)
from compression_core.models.families import WORD_EMBEDDINGS
from compression_core.models.model import Model, weights_of
from compression_core.models.tokenizer import write_tokenizer
from compression_core.models.weights import PADDLE_WEIGHTS, read_arrays


def save_checkpoint(model: Model, folder: Path) -> None:
    """Write the weights, the config and the tokenizer into `folder`, which exists."""
    source, head, weights = model.source, model.head, weights_of(model.network)
    config = {
        "format_version": FORMAT_VERSION,
        "model_type": source.family.name,
        **network_settings(source.config, source.family),
        "pad_token_id": source.pad_token_id,
        **source.tokenizer_settings,
        "stack": asdict(model.config),
        # A live network of the user's own class must not come back as PaddleNLP's.
        "head_kind": source.head_kind if source.folder is None else head.kind,
        "labels": list(head.labels),
        "problem_type": head.problem_type,
        "head_settings": dict(head.settings),
    }
    if CROSS_ENCODER_KEY in source.config and not head.fresh:
        config[CROSS_ENCODER_KEY] = source.config[CROSS_ENCODER_KEY]
    if tables := [array for name, array in weights.items() if name.endswith(WORD_EMBEDDINGS)]:
        config["vocab_size"] = len(tables[0])
    text = json.dumps(config, indent=2, ensure_ascii=False)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")
    with (folder / PADDLE_WEIGHTS).open("wb") as file:
        pickle.dump(weights, file, protocol=4)  # Paddle's own format, so `paddle.load` reads it too
    if source.tokenizer is not None:
        write_tokenizer(folder, source.tokenizer)


def restore_checkpoint(like: Model, folder: Path) -> Model:
    """Return a copy of `like` with a checkpoint's encoder and weights, for classes that we cannot build."""
    config = read_json(folder / "config.json")
    if config.get("format_version") != FORMAT_VERSION or "stack" not in config:
        raise InputError(f"{folder} is not a checkpoint of format_version {FORMAT_VERSION}; pass one that is")
    model = like.with_weights(read_encoder_config(config), read_arrays(folder / PADDLE_WEIGHTS))
    return replace(model, source=replace(model.source, encoder_config=model.config))
