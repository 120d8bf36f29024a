"""Our encoder stack, which takes the place of any family's own.

It has a head count and an FFN size for each layer, either of which may be zero. Its parameters keep
the names of Paddle's `TransformerEncoder`. Padding is dropped on the way in, so that every linear
layer sees a matrix of real tokens: no time is spent on padding, and no statistic is skewed by it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from compression_core.errors import InputError
from compression_core.models.packing import MASKED, Packing
from compression_core.models.shape import StackShape


def empty_linear(inputs: int, outputs: int) -> nn.Layer:
    """Return a linear layer of zeros, which is quicker to make than a random one."""
    if inputs == 0:
        return Bias(outputs)
    return nn.Linear(inputs, outputs, weight_attr=nn.initializer.Constant(0.0))


class Bias(nn.Layer):
    """What is left of an output projection when its sublayer has no heads or neurons."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = self.create_parameter([size], is_bias=True)


class Gate(nn.Layer):
    """Picks tokens: those that the layers from here on still need, or those that take an FFN's wide branch."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("weight", paddle.zeros([size, 1]))
        self.register_buffer("bias", paddle.zeros([1]))

    def forward(self, tokens: Tensor) -> Tensor:
        return (paddle.matmul(tokens, self.weight) + self.bias).reshape([-1]) > 0


@dataclass
class Attended:
    """What one layer's attention leaves besides its output."""

    probabilities: Tensor | None = None
    keys_and_values: tuple[Tensor, Tensor] | None = None


class Attention(nn.Layer):
    """Self-attention with as many heads as its projections give."""

    def __init__(self, shape: StackShape, heads: int) -> None:
        super().__init__()
        self.heads, self.head_size, self.dropout = heads, shape.head_size, shape.attention_dropout
        self.folds = False  # a shortcut for training, without dropout, scales, hooks or stand-ins for the projections
        size = heads * shape.head_size
        if heads:
            self.q_proj = empty_linear(shape.hidden_size, size)
            self.k_proj = empty_linear(shape.hidden_size, size)
            self.v_proj = empty_linear(shape.hidden_size, size)
        self.out_proj = empty_linear(size, shape.hidden_size)

    def forward(
        self, tokens: Tensor, packing: Packing, mask: Tensor, scales: Tensor | None, past: Any, others: Tensor | None
    ) -> tuple[Tensor, Attended]:
        if not self.heads:
            return self.out_proj.bias, Attended()
        context, attended = self.attend(tokens, packing, mask, scales, past, others)
        return self.out_proj(context), attended

    def attend(
        self, tokens: Tensor, packing: Packing, mask: Tensor, scales: Tensor | None, past: Any, others: Tensor | None
    ) -> tuple[Tensor, Attended]:
        """Return the heads' outputs side by side, before their projection.

        With `others`, which give the keys and values, `tokens` are only those at position 0.
        """
        first = others is not None
        if first and self.folds:
            return self._folded(tokens, packing.pad(others), mask[:, 0, :1]), Attended()
        seen = others if first else tokens
        keys, values = (self._split(packing.pad(project(seen))) for project in (self.k_proj, self.v_proj))
        if first:
            queries, mask = self.q_proj(tokens).unsqueeze(1), mask[:, :, :1]
        else:
            queries = packing.pad(self.q_proj(tokens))
        if past is not None:
            keys, values = paddle.concat([past[0], keys], axis=2), paddle.concat([past[1], values], axis=2)
        scores = paddle.matmul(self._split(queries) * self.head_size**-0.5, keys, transpose_y=True)
        probabilities = _dropout(functional.softmax(scores + mask), self.dropout, self.training)
        if scales is not None:
            probabilities = probabilities * scales[: keys.shape[1]].reshape([1, -1, 1, 1])
        context = paddle.matmul(probabilities, values).transpose([0, 2, 1, 3]).flatten(2)
        context = context[:, 0] if first else packing.pack(context)
        return context, Attended(probabilities, (keys, values))

    def _folded(self, tokens: Tensor, padded: Tensor, mask: Tensor) -> Tensor:
        """Attend from position 0 without forming keys or values, as the served graph does."""
        by_head, swap = [-1, self.heads, self.head_size], [1, 0, 2]
        queries = self.q_proj(tokens).reshape(by_head).transpose(swap) * self.head_size**-0.5
        keys, values = (project.weight.reshape(by_head).transpose(swap) for project in (self.k_proj, self.v_proj))
        probes = paddle.matmul(queries, keys, transpose_y=True).transpose(swap)
        mixed = paddle.matmul(functional.softmax(paddle.matmul(probes, padded, transpose_y=True) + mask), padded)
        return paddle.matmul(mixed.transpose(swap), values).transpose(swap).flatten(1) + self.v_proj.bias

    def _split(self, padded: Tensor) -> Tensor:
        """[batch, length, heads × head size] to [batch, heads, length, head size]."""
        heads = padded.shape[-1] // self.head_size
        return padded.reshape([0, 0, heads, self.head_size]).transpose([0, 2, 1, 3])


class Block(nn.Layer):
    """One layer: attention, then the feed-forward network (FFN), each with its residual sum and norm."""

    def __init__(self, shape: StackShape, heads: int, neurons: int, wide: int = 0) -> None:
        super().__init__()
        self.stack_shape, self.neurons, self.wide = shape, neurons, wide
        self.fork = Gate(shape.hidden_size) if wide else None
        self.self_attn = Attention(shape, heads)
        if neurons:
            self.linear1 = empty_linear(shape.hidden_size, neurons)
        self.linear2 = empty_linear(neurons, shape.hidden_size)
        self.norm1 = nn.LayerNorm(shape.hidden_size, shape.norm_epsilon)
        self.norm2 = nn.LayerNorm(shape.hidden_size, shape.norm_epsilon)
        self.sum1, self.sum2 = nn.Identity(), nn.Identity()  # where hooks can see the residual sums

    def forward(
        self, tokens: Tensor, packing: Packing, mask: Tensor, scales: Tensor | None, past: Any, others: Tensor | None
    ) -> tuple[Tensor, Attended]:
        update, attended = self.self_attn(self.normed(tokens), packing, mask, scales, past, self.normed(others))
        tokens = self._add(tokens, update, self.sum1, self.norm1)
        update = self.linear2(self.fire(tokens)) if self.neurons else self.linear2.bias
        return self._add(tokens, update, self.sum2, self.norm2), attended

    def fire(self, tokens: Tensor) -> Tensor:
        """Return the neurons' outputs. Those of the branch that a token does not take are zero."""
        shape = self.stack_shape
        fired = activate(self.linear1(self.norm2(tokens) if shape.pre_norm else tokens), shape.activation)
        if self.fork is None:
            return fired
        taken = self.fork(tokens).unsqueeze(1) == (paddle.arange(self.neurons) < self.wide)
        return fired * taken.astype(fired.dtype)

    def normed(self, tokens: Tensor | None) -> Tensor | None:
        """Return tokens as attention reads them."""
        return self.norm1(tokens) if self.stack_shape.pre_norm and tokens is not None else tokens

    def _add(self, tokens: Tensor, update: Tensor, seen: nn.Layer, norm: nn.Layer) -> Tensor:
        total = seen(tokens + _dropout(update, self.stack_shape.dropout, self.training))
        return total if self.stack_shape.pre_norm else norm(total)


class Encoder(nn.Layer):
    """The stack. PaddleNLP's models call it exactly as they call their own."""

    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        self.stack_shape = shape
        sizes = enumerate(zip(shape.heads, shape.neurons, strict=True))
        self.layers = nn.LayerList([Block(shape, *counts, shape.fork_at(layer)) for layer, counts in sizes])
        self.norm = nn.LayerNorm(shape.hidden_size, shape.norm_epsilon) if shape.final_norm else None
        self.gates = nn.LayerDict({str(layer): Gate(shape.hidden_size) for layer in shape.gates})
        # The output at every token that a gate has dropped.
        self.filler = self.create_parameter([shape.hidden_size], is_bias=True) if shape.gates else None
        self.first_only = False  # the last layer computes, and the stack returns, only position 0
        self._use_cache = False  # PaddleNLP's models set this before each call

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Sequence[Any] | None = None,
        output_attentions: bool | None = False,
        output_hidden_states: bool | None = False,
        return_dict: bool | None = False,
        head_mask: Any = None,
        record: list[Tensor] | None = None,
        packings: list[Packing] | None = None,
    ) -> Any:
        """Encode `src` [batch, length, hidden].

        `head_mask` is [heads] for all layers, or one such for each. `record` receives the embedding
        output and each layer's, as rows of real tokens. `packings` receives the layout of each of those, before
        its layer runs.
        """
        if self.stack_shape.gates and (cache is not None or self._use_cache):
            raise InputError("a model that drops tokens cannot cache keys and values; leave use_cache off")
        mask = additive_mask(src_mask, src)
        packing = Packing(real_positions(mask if cache is None else mask[..., -src.shape[1] :]))
        states, attended = [packing.pack(src)], []
        others, narrow_from = None, self.stack_shape.first_only_from(self.first_only)
        layouts = [] if packings is None else packings
        layouts[:] = [packing]
        for index, block in enumerate(self.layers):
            per_layer = head_mask is not None and (isinstance(head_mask, list) or head_mask.ndim == 2)
            scales = head_mask[index] if per_layer else head_mask
            tokens = states[-1]
            if index in self.stack_shape.gates:
                tokens, packing = packing.keeping(tokens, self.gates[str(index)](tokens))
                mask = packing.mask
            layouts.append(packing)
            if index == narrow_from:
                tokens, others = packing.first(tokens), tokens
            tokens, extra = block(tokens, packing, mask, scales, cache[index] if cache else None, others)
            states.append(tokens)
            attended.append(extra)
        if self.norm is not None:
            states[-1] = self.norm(states[-1])
        if record is not None:
            record.extend(states)

        def padded(index: int) -> Tensor:
            if others is not None and index > narrow_from:
                return states[index].unsqueeze(1)
            return layouts[index].restore(states[index], self.filler)

        output = padded(len(states) - 1)
        extras = {
            "past_key_values": tuple(a.keys_and_values for a in attended) if self._use_cache else None,
            "hidden_states": tuple(map(padded, range(len(states)))) if output_hidden_states else None,
            "attentions": tuple(a.probabilities for a in attended) if output_attentions else None,
        }
        if return_dict:
            return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, **extras)
        asked = [extra for extra in extras.values() if extra is not None]
        return (output, *asked) if asked else output


def find_encoder(network: nn.Layer) -> tuple[str, Encoder]:
    """Return the name and the layer of our stack in `network`."""
    return next((name, layer) for name, layer in network.named_sublayers() if isinstance(layer, Encoder))


@contextmanager
def first_position_only(network: nn.Layer, wanted: bool = True) -> Iterator[None]:
    """Inside the block, the last layer computes only the position that a sequence classifier reads."""
    encoder = find_encoder(network)[1]
    before, encoder.first_only = encoder.first_only, wanted
    try:
        yield
    finally:
        encoder.first_only = before


def additive_mask(mask: Tensor | None, src: Tensor) -> Tensor:
    """Return `mask` as [batch, heads or 1, queries or 1, keys], 0 at real keys and far below at others."""
    if mask is None:
        return paddle.zeros_like(src[:, :, 0]).unsqueeze([1, 2])
    if not paddle.is_floating_point(mask):
        mask = (1.0 - mask.astype("float32")) * MASKED
    return mask if mask.ndim == 4 else mask.unsqueeze([1, 2] if mask.ndim == 2 else [1])


def real_positions(mask: Tensor) -> Tensor:
    """Return which positions [batch, length] of an additive mask are not padding."""
    visible = mask.max(axis=[1, 2])
    # Measured from the maximum, so that a batch of nothing but padding, such as a warm-up call, still runs.
    return visible > visible.max() + MASKED / 2


def activate(values: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return functional.relu(values)
    return functional.gelu(values, approximate=activation == "gelu_tanh")


def _dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    return functional.dropout(values, rate) if training and rate else values
