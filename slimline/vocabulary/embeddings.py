"""The rows of the word and position embedding matrices that a cut keeps, and the config that goes with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compression_core.errors import InputError
from compression_core.models.families import WORD_EMBEDDINGS, Family
from compression_core.models.weights import BUFFERS, PRETRAINING_HEADS

POSITION_EMBEDDINGS = "embeddings.position_embeddings.weight"


def special_ids(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the entries of a config that are ids of tokens."""
    return {key: value for key, value in config.items() if key.endswith("_token_id") and isinstance(value, int)}


def cut_weights(
    weights: Mapping[str, np.ndarray], config: Mapping[str, Any], family: Family, kept: Sequence[int], length: int
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the weights for the tokens `kept` and `length` positions, and the config's entries that change."""
    new_ids = {old: new for new, old in enumerate(kept)}
    changes: dict[str, Any] = {key: new_ids.get(old) for key, old in special_ids(config).items()}
    positions = np.arange(length)
    if family.positions_after_padding:  # so the rows move by as much as the padding id does
        old, new = config["pad_token_id"], changes["pad_token_id"]
        positions = np.maximum(np.arange(new + 1 + length) - new + old, 0)
    cuts: list[tuple[str, str, Any]] = [(WORD_EMBEDDINGS, "vocab_size", kept)]
    if config.get("position_biased_input", True):
        cuts.append((POSITION_EMBEDDINGS, "max_position_embeddings", positions))
    changes |= {key: len(rows) for _, key, rows in cuts}

    result = {name: array for name, array in weights.items() if not name.endswith(BUFFERS)}
    for matrix, key, rows in cuts:
        names = [name for name in weights if name.endswith(matrix)]
        if not names or any(len(weights[name]) != config[key] for name in names):
            raise InputError(
                f"the config's {key} is {config[key]:,}, but the weights have no {matrix} with that many rows; "
                "use the config and the weights that were saved together"
            )
        result |= {name: weights[name][np.asarray(rows)] for name in names}
    for name, array in weights.items():
        if name.startswith(PRETRAINING_HEADS) and config["vocab_size"] in array.shape:  # it scores every token
            result[name] = array.take(kept, axis=array.shape.index(config["vocab_size"]))
    return result, changes
