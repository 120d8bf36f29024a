"""What a user's network returns: which parts are logits, and how to put logits back into that structure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.batches import Arrays
from compression_core.errors import InputError
from compression_core.models.model import Model, as_outputs, hooked

Level = Literal["sequence", "token", "position"]
"""The shape of an output: [batch, labels], [batch, length, labels] or [batch, length]."""

_ROWS, _LENGTHS = 3, (7, 11)  # of two probe batches; an axis that has both lengths in turn is the sequence's


class OutputStructure:
    """The parts of a network's result, found by running it on a batch of the inputs that it takes."""

    def __init__(self, model: Model, batch: Arrays, label_count: int) -> None:
        self._inputs = tuple(batch)
        probes = [
            {name: np.tile(np.resize(values[0, :2], length), (_ROWS, 1)) for name, values in batch.items()}
            for length in _LENGTHS
        ]
        short, long = (_run(model.network, inputs) for inputs in probes)
        self._container: Any = type(short) if isinstance(short, Mapping | tuple | list) else None
        self._keys: tuple[str, ...] = tuple(short) if isinstance(short, Mapping) else ()
        parts = as_outputs(short)
        self._count = len(parts)
        levels = {i: level for i, level in enumerate(map(_level, parts, as_outputs(long))) if level}
        if len(levels) > label_count:  # more than the labels account for, so some may be hidden states
            levels = {i: level for i, level in levels.items() if parts[i].shape[-1] != model.config.hidden_size}
        if not levels:
            raise InputError(
                f"{model.source.name} returns no logits; return floats of shape [batch, labels], "
                "[batch, length, labels] or [batch, length]"
            )
        self.indices, self.levels = tuple(levels), tuple(levels.values())
        self.sizes = tuple(parts[index].shape[-1] if parts[index].ndim > 1 else 1 for index in levels)
        self._shallow = model.copy(share_weights=True)  # one layer is enough for the parts that ignore the encoder
        del self._shallow.encoder.layers[1:]
        self._from_inputs = self._independent(as_outputs(_run(model.network, batch)), batch)

    @property
    def names(self) -> list[str]:
        """A name for each of the logits: its key, where the network returns a dict."""
        if self._keys:
            return [self._keys[index] for index in self.indices]
        return ["logits"] if len(self.indices) == 1 else [f"logits_{index}" for index in range(len(self.indices))]

    def patch(self, network: nn.Layer, pad_token_id: int) -> None:
        """Add hooks to `network`, our copy, so that it takes an attention mask and returns only its logits."""

        def mask_as_padding(_: nn.Layer, given: tuple, named: dict[str, Tensor]) -> tuple[tuple, dict[str, Tensor]]:
            named = dict(named)
            mask = named.pop("attention_mask")
            return given, named | {"input_ids": (named["input_ids"] - pad_token_id) * mask + pad_token_id}

        if "attention_mask" not in self._inputs:
            network.register_forward_pre_hook(mask_as_padding, with_kwargs=True)
        if len(self.indices) < self._count:
            network.register_forward_post_hook(lambda _, __, result: self.logits(result))

    def logits(self, result: Any) -> tuple[Tensor, ...]:
        """Return the parts of the network's result that are logits."""
        parts = as_outputs(result)
        return tuple(parts[index] for index in self.indices)

    def rebuild(self, logits: Sequence[Tensor], inputs: Arrays) -> Any:
        """Return the logits as the network would have.

        Another part is there too if it follows from the inputs alone, as a padding mask does, and is None if not.
        """
        parts: dict[int, Any] = dict(zip(self.indices, logits, strict=True))
        if self._from_inputs:
            others = as_outputs(_run(self._shallow.network, {name: inputs[name] for name in self._inputs}))
            parts |= {index: others[index] for index in self._from_inputs}
        values = [parts.get(index) for index in range(self._count)]
        if self._container is None:
            return values[0]
        if self._keys:
            return self._container(**dict(zip(self._keys, values, strict=True)))
        return getattr(self._container, "_make", self._container)(values)

    def _independent(self, parts: Sequence[Any], batch: Arrays) -> list[int]:
        """Return the indices of the tensors that stay the same when the encoder's output is noise."""
        indices = [i for i, part in enumerate(parts) if i not in self.indices and isinstance(part, Tensor)]
        random = np.random.default_rng(0)

        def noise(_: Tensor, result: Tensor) -> Tensor:
            return paddle.to_tensor(30 * random.standard_normal(result.shape, np.float32))

        with hooked(self._shallow.encoder, {"layers.0.norm2": noise}):
            for _ in range(3 if indices else 0):
                noisy = as_outputs(_run(self._shallow.network, batch))
                indices = [index for index in indices if np.array_equal(noisy[index].numpy(), parts[index].numpy())]
        return indices


def _run(network: nn.Layer, inputs: Arrays) -> Any:
    with paddle.no_grad():
        return network(**{name: paddle.to_tensor(values) for name, values in inputs.items()})


def _level(short: Any, long: Any) -> Level | None:
    if not isinstance(short, Tensor) or short.dtype != paddle.float32 or short.shape[:1] != [_ROWS]:
        return None
    if short.shape == long.shape:
        return "sequence" if short.ndim <= 2 else None
    if (short.shape[1], long.shape[1]) != _LENGTHS or short.shape[2:] != long.shape[2:] or short.ndim > 3:
        return None
    return "token" if short.ndim == 3 else "position"
