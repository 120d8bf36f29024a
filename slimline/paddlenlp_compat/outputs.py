"""What a live network returns: which parts are logits, and how to put them back in the form it gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.batches import Arrays
from compression_core.errors import InputError
from compression_core.models.model import Model, as_outputs, hooked
from compression_core.task import IGNORED
from slimline.paddlenlp_compat.collation import Collation

Form = Literal["sequence", "token", "position"]
_LABEL_ROWS = 500  # that show what the labels are
_LENGTHS = (7, 11)  # an axis that follows both is the length


class Returned:
    """The parts of a network's result, found by running it on a batch of the inputs that it takes."""

    def __init__(self, model: Model, batch: Arrays, label_count: int) -> None:
        self._inputs = tuple(batch)
        trials = [
            {name: np.tile(np.resize(values[0, :2], length), (3, 1)) for name, values in batch.items()}
            for length in _LENGTHS
        ]
        short, long = (_run(model.network, inputs) for inputs in trials)
        self._container: Any = type(short) if isinstance(short, Mapping | tuple | list) else None
        self.keys: tuple[str, ...] = tuple(short) if isinstance(short, Mapping) else ()
        parts = as_outputs(short)
        self._count = len(parts)
        forms = {i: form for i, pair in enumerate(zip(parts, as_outputs(long), strict=True)) if (form := _form(*pair))}
        if len(forms) > label_count:  # more than the labels account for, so some may be hidden states
            forms = {i: form for i, form in forms.items() if parts[i].shape[-1] != model.config.hidden_size}
        if not forms:
            raise InputError(
                f"{model.source.name} returns no logits; return floats of shape [batch, labels], "
                "[batch, length, labels] or [batch, length]"
            )
        self.places, self.forms = tuple(forms), tuple(forms.values())
        self.sizes = tuple(parts[index].shape[-1] if parts[index].ndim > 1 else 1 for index in forms)
        self._shell = model.copy(share_weights=True)
        del self._shell.encoder.layers[1:]
        self._from_inputs = self._independent(as_outputs(_run(model.network, batch)), batch)

    def confine(self, network: nn.Layer, pad_token_id: int) -> None:
        """Change `network`, a copy of ours, so that it takes an attention mask and returns only its logits."""
        places = self.places

        def mask_as_padding(_: nn.Layer, given: tuple, named: dict[str, Tensor]) -> tuple[tuple, dict[str, Tensor]]:
            named = dict(named)
            mask = named.pop("attention_mask")
            return given, named | {"input_ids": (named["input_ids"] - pad_token_id) * mask + pad_token_id}

        if "attention_mask" not in self._inputs:
            network.register_forward_pre_hook(mask_as_padding, with_kwargs=True)
        if len(places) < self._count:
            network.register_forward_post_hook(lambda _, __, result: tuple(as_outputs(result)[i] for i in places))

    def logits_among(self, parts: Sequence[Any]) -> Sequence[Any]:
        """Return the logits among the outputs of a graph, which may or may not have the other parts."""
        return [parts[index] for index in self.places] if len(parts) == self._count else parts

    def rebuild(self, logits: Sequence[Tensor], inputs: Arrays) -> Any:
        """Return the logits as the network would have.

        Another part is there too if it follows from the inputs alone, as a padding mask does, and is None if not.
        """
        parts: dict[int, Any] = dict(zip(self.places, logits, strict=True))
        if self._from_inputs:
            others = as_outputs(_run(self._shell.network, {name: inputs[name] for name in self._inputs}))
            parts |= {index: others[index] for index in self._from_inputs}
        values = [parts.get(index) for index in range(self._count)]
        if self._container is None:
            return values[0]
        if self.keys:
            return self._container(**dict(zip(self.keys, values, strict=True)))
        return getattr(self._container, "_make", self._container)(values)

    def _independent(self, parts: Sequence[Any], batch: Arrays) -> list[int]:
        """Return the places of the tensors that stay the same when the stack gives noise."""
        places = [i for i, part in enumerate(parts) if i not in self.places and isinstance(part, Tensor)]
        random = np.random.default_rng(0)

        def noise(_: Tensor, result: Tensor) -> Tensor:
            return paddle.to_tensor(30 * random.standard_normal(result.shape, np.float32))

        with hooked(self._shell.encoder, {"layers.0.norm2": noise}):
            for _ in range(3 if places else 0):
                noisy = as_outputs(_run(self._shell.network, batch))
                places = [index for index in places if np.array_equal(noisy[index].numpy(), parts[index].numpy())]
        return places


def one_output_kind(stated: str | None, collation: Collation, dataset: Any) -> Literal["multi_label", "regression"]:
    """Return the kind of an output that is one number a row. With labels 0 and 1, it is a sigmoid's logit.

    `stated` is the config's problem type, which has the last word.
    """
    if stated is not None:
        return "regression" if stated == "regression" else "multi_label"
    names = [name for name in collation.label_names if collation.probe[name][0].size == 1]
    indices = np.random.default_rng(0).permutation(len(dataset))[: _LABEL_ROWS if names else 0]
    targets = [collation.feature(dataset, dataset[int(index)]).targets for index in indices]
    counts = Counter(row[name].item() for row in targets for name in names)
    is_binary = counts.keys() & {0, 1} and counts.keys() <= {0, 1, -1, IGNORED}
    return "multi_label" if is_binary and 2 * counts[-1] <= min(counts[0], counts[1]) else "regression"


def _run(network: nn.Layer, inputs: Arrays) -> Any:
    with paddle.no_grad():
        return network(**{name: paddle.to_tensor(values) for name, values in inputs.items()})


def _form(short: Any, long: Any) -> Form | None:
    if not isinstance(short, Tensor) or short.dtype != paddle.float32 or short.shape[:1] != [3]:
        return None
    if short.shape == long.shape:
        return "sequence" if short.ndim <= 2 else None
    if (short.shape[1], long.shape[1]) != _LENGTHS or short.shape[2:] != long.shape[2:] or short.ndim > 3:
        return None
    return "token" if short.ndim == 3 else "position"
