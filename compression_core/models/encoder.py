"""Our encoder, which takes the place of any family's own.

It has a head count and an FFN size for each layer, either of which may be zero. Its parameters keep
the names of Paddle's `TransformerEncoder`. Padding is dropped on the way in, so that every linear
layer sees a matrix of real tokens: no time is spent on padding, and no statistic is skewed by it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from compression_core.errors import InputError
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.layers import LayerNorm, Linear, is_eager_on_cpu
from compression_core.models.packing import Packing
from compression_core.models.positions import RelativePositions
from compression_core.outputs import MASKED

UNPADDED_FROM = 64  # tokens in the longest row, from which attention is quicker on a CPU one row at a time


def empty_linear(inputs: int, outputs: int) -> nn.Layer:
    """Return a linear layer of zeros, which is quicker to make than a random one."""
    if inputs == 0:
        return Bias(outputs)
    return Linear(inputs, outputs, weight_attr=nn.initializer.Constant(0.0))


class Bias(nn.Layer):
    """What is left of an output projection when its sublayer has no heads or neurons."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = self.create_parameter([size], is_bias=True)

    def forward(self, _: Tensor | None) -> Tensor:
        return self.bias


class Gate(nn.Layer):
    """A linear classifier of tokens: those that token pruning keeps, or those for a routed FFN's first branch."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("weight", paddle.zeros([size, 1]))
        self.register_buffer("bias", paddle.zeros([1]))

    def forward(self, tokens: Tensor) -> Tensor:
        return (paddle.matmul(tokens, self.weight) + self.bias).reshape([-1]) > 0


@dataclass
class AttentionOutput:
    context: Tensor | None = None  # the heads' outputs side by side, before their projection
    probabilities: Tensor | None = None
    keys_and_values: tuple[Tensor, Tensor] | None = None


@dataclass
class Trace:
    """The latest forward pass: the embeddings and each layer's output as rows of real tokens, and their layouts."""

    states: list[Tensor] = field(default_factory=list)
    packings: list[Packing] = field(default_factory=list)  # each is added before its layer runs


class Attention(nn.Layer):
    """Self-attention with as many heads as its projections give."""

    def __init__(self, config: EncoderConfig, layer: int) -> None:
        super().__init__()
        heads = config.heads[layer]
        self.positions = RelativePositions(config, layer) if heads and config.has_relative_positions else None
        self.heads, self.head_size, self.dropout = heads, config.head_size, config.attention_dropout
        size = heads * config.head_size
        if heads:
            self.q_proj = empty_linear(config.hidden_size, size)
            self.k_proj = empty_linear(config.hidden_size, size)
            self.v_proj = empty_linear(config.hidden_size, size)
        self.out_proj = empty_linear(size, config.hidden_size)

    def attend(
        self,
        tokens: Tensor,
        memory: Tensor | None,
        packing: Packing,
        mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        past: Any = None,
    ) -> AttentionOutput:
        """Attend. With `memory`, which gives the keys and values, `tokens` are only the [CLS] tokens.

        Without a `mask` only padding is masked, and only the context may be returned.
        """
        if not self.heads:
            return AttentionOutput()
        if mask is None:
            is_plain = memory is None and head_mask is None and self.positions is None
            if is_plain and is_eager_on_cpu(tokens) and packing.size[1] >= UNPADDED_FROM:
                return AttentionOutput(self._unpadded(tokens, packing))
            mask = packing.mask
        attended = tokens if memory is None else memory
        keys, values = (self._split(packing.pad(project(attended))) for project in (self.k_proj, self.v_proj))
        if memory is None:
            queries = packing.pad(self.q_proj(tokens))
        else:
            queries, mask = self.q_proj(tokens).unsqueeze(1), mask[:, :, :1]
        if past is not None:
            keys, values = paddle.concat([past[0], keys], axis=2), paddle.concat([past[1], values], axis=2)
        queries = self._split(queries)
        if self.positions is not None:
            queries, keys, bias = self.positions(queries, keys, packing.positions, memory is not None)
            mask = mask + bias
        scores = paddle.matmul(queries * self.head_size**-0.5, keys, transpose_y=True)
        if is_eager_on_cpu(scores):  # several times as fast as broadcasting it
            mask = mask.expand(scores.shape)
        probabilities = _dropout(functional.softmax(scores + mask), self.dropout, self.training)
        if head_mask is not None:
            probabilities = probabilities * head_mask[: keys.shape[1]].reshape([1, -1, 1, 1])
        context = paddle.matmul(probabilities, values).transpose([0, 2, 1, 3]).flatten(2)
        context = packing.pack(context) if memory is None else context[:, 0]
        return AttentionOutput(context, probabilities, (keys, values))

    def _unpadded(self, tokens: Tensor, packing: Packing) -> Tensor:
        lengths = [length for length in packing.row_counts(tokens).tolist() if length]
        projected = self.q_proj(tokens) * self.head_size**-0.5, self.k_proj(tokens), self.v_proj(tokens)
        by_head = (values.reshape([0, -1, self.head_size]).transpose([1, 0, 2]) for values in projected)
        contexts = []
        for queries, keys, values in zip(*(paddle.split(part, lengths, axis=1) for part in by_head), strict=True):
            probabilities = functional.softmax(paddle.matmul(queries, keys, transpose_y=True))
            contexts.append(paddle.matmul(_dropout(probabilities, self.dropout, self.training), values))
        return paddle.concat(contexts, axis=1).transpose([1, 0, 2]).flatten(1)

    def _split(self, padded: Tensor) -> Tensor:
        """[batch, length, heads × head size] to [batch, heads, length, head size]."""
        heads = padded.shape[-1] // self.head_size
        return padded.reshape([0, 0, heads, self.head_size]).transpose([0, 2, 1, 3])


class Block(nn.Layer):
    """One layer: attention, then the feed-forward network (FFN), each with its residual sum and norm."""

    def __init__(self, config: EncoderConfig, layer: int) -> None:
        super().__init__()
        self.config, self.neurons, self.routed_neurons = config, config.neurons[layer], config.routed_neurons(layer)
        self.fork = Gate(config.hidden_size) if self.routed_neurons else None  # a routed FFN's router
        self.self_attn = Attention(config, layer)
        if self.neurons:
            self.linear1 = empty_linear(config.hidden_size, self.neurons)
        self.linear1_gate = (
            empty_linear(config.hidden_size, self.neurons) if self.neurons and config.gated_ffn else None
        )
        self.linear2 = empty_linear(self.neurons, config.hidden_size)
        self.norm1 = LayerNorm(config.hidden_size, config.norm_epsilon) if layer or config.first_norm else nn.Identity()
        self.norm2 = LayerNorm(config.hidden_size, config.norm_epsilon)
        self.sum1, self.sum2 = nn.Identity(), nn.Identity()  # where hooks can see the residual sums

    def forward(self, tokens: Tensor, memory: Tensor | None, *arguments: Any) -> tuple[Tensor, AttentionOutput]:
        """Return the new hidden states. The further `arguments` are those of `Attention.attend`."""
        attention = self.self_attn.attend(self.normed(tokens), self.normed(memory), *arguments)
        tokens = self._add(tokens, self.self_attn.out_proj(attention.context), self.sum1, self.norm1)
        update = self.linear2(self.intermediate(tokens) if self.neurons else None)
        return self._add(tokens, update, self.sum2, self.norm2), attention

    def intermediate(self, tokens: Tensor) -> Tensor:
        """Return the neurons' outputs. In a routed FFN, those of the branch that a token does not take are zero."""
        normed = self.norm2(tokens) if self.config.pre_norm else tokens
        values = activate(self.linear1(normed), self.config.activation)
        if self.linear1_gate is not None:
            values = values * self.linear1_gate(normed)
        if self.fork is None:
            return values
        taken = self.fork(tokens).unsqueeze(1) == (paddle.arange(self.neurons) < self.routed_neurons)
        return values * taken.astype(values.dtype)

    def normed(self, tokens: Tensor | None) -> Tensor | None:
        """Return tokens as attention reads them."""
        return self.norm1(tokens) if self.config.pre_norm and tokens is not None else tokens

    def _add(self, tokens: Tensor, update: Tensor, residual: nn.Layer, norm: nn.Layer) -> Tensor:
        total = residual(tokens + _dropout(update, self.config.dropout, self.training))
        return total if self.config.pre_norm else norm(total)


class Convolution(nn.Layer):
    """DeBERTa-v2's convolution over the embeddings, with its own residual sum and norm."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.activation, size = config.conv_activation, config.hidden_size
        self.conv = nn.Conv1D(size, size, config.conv_kernel, padding=config.conv_kernel // 2, data_format="NLC")
        self.norm = LayerNorm(size, config.norm_epsilon)

    def forward(self, tokens: Tensor, embedded: Tensor, packing: Packing, cls_only: bool) -> Tensor:
        padded = packing.pad(embedded) * packing.real.astype("float32").unsqueeze(2)
        update = packing.pack(activate(self.conv(padded), self.activation))
        return self.norm(tokens + (packing.first(update) if cls_only else update))


class Encoder(nn.Layer):
    """The layers. It takes the arguments of Paddle's `TransformerEncoder`, so it can stand in any live network."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.LayerList([Block(config, layer) for layer in range(len(config.heads))])
        self.norm = LayerNorm(config.hidden_size, config.norm_epsilon) if config.final_norm else None
        self.conv = Convolution(config) if config.conv_kernel else None
        self.gates = nn.LayerDict({str(layer): Gate(config.hidden_size) for layer in config.gates})
        # The output at every token that has been pruned.
        self.filler = self.create_parameter([config.hidden_size], is_bias=True) if config.gates else None
        self.cls_only = False  # the last layer computes, and the encoder returns, only the [CLS] token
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
        trace: Trace | None = None,
    ) -> Any:
        """Encode `src` [batch, length, hidden]. `head_mask` is [heads] for all layers, or one such for each."""
        if self.config.gates and (cache is not None or self._use_cache):
            raise InputError("a model with token pruning cannot cache keys and values; leave use_cache off")
        mask = additive_mask(src_mask, src)
        packing = Packing(real_positions(mask if cache is None else mask[..., -src.shape[1] :]))
        if is_eager_on_cpu(src) and not (output_attentions or cache or self._use_cache):
            mask = None if _masks_only_padding(mask, packing) else mask
        trace = trace or Trace()
        states, packings = trace.states, trace.packings = [packing.pack(src)], [packing]
        attentions, memory, cls_only_from = [], None, self.config.cls_only_from(self.cls_only)
        per_layer = head_mask is not None and (isinstance(head_mask, list) or head_mask.ndim == 2)
        for index, block in enumerate(self.layers):
            tokens = states[-1]
            if index in self.config.gates:
                tokens, packing = packing.keeping(tokens, self.gates[str(index)](tokens))
                mask = None if mask is None else packing.mask
            packings.append(packing)
            if index == cls_only_from:
                tokens, memory = packing.first(tokens), tokens
            heads, past = head_mask[index] if per_layer else head_mask, cache[index] if cache else None
            tokens, attention = block(tokens, memory, packing, mask, heads, past)
            if self.conv is not None and not index:
                tokens = self.conv(tokens, states[0], packing, memory is not None)
            states.append(tokens)
            attentions.append(attention)
        if self.norm is not None:
            states[-1] = self.norm(states[-1])

        def padded(index: int) -> Tensor:
            if index > cls_only_from:
                return states[index].unsqueeze(1)
            return packings[index].restore(states[index], self.filler)

        return as_paddlenlp_output(
            padded(len(states) - 1),
            return_dict,
            past_key_values=tuple(a.keys_and_values for a in attentions) if self._use_cache else None,
            hidden_states=tuple(map(padded, range(len(states)))) if output_hidden_states else None,
            attentions=tuple(a.probabilities for a in attentions) if output_attentions else None,
        )


def as_paddlenlp_output(output: Tensor, return_dict: bool | None, **extras: Any) -> Any:
    """Return an encoder's output, with those `extras` that were asked for, as PaddleNLP's models expect it."""
    if return_dict:
        from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, **extras)
    asked = [extra for extra in extras.values() if extra is not None]
    return (output, *asked) if asked else output


def find_encoder(network: nn.Layer) -> tuple[str, Encoder]:
    """Return the name and the layer of our encoder in `network`."""
    return next((name, layer) for name, layer in network.named_sublayers() if isinstance(layer, Encoder))


def additive_mask(mask: Tensor | None, src: Tensor) -> Tensor:
    """Return `mask` as [batch, heads or 1, queries or 1, keys], 0 at real keys and far below at padding."""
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


def _masks_only_padding(mask: Tensor, packing: Packing) -> bool:
    return mask.shape == packing.mask.shape and np.array_equal(mask.numpy()[:, 0, 0] == 0, packing.real.numpy())


def activate(values: Tensor, activation: str) -> Tensor:
    if activation in ("relu", "tanh"):
        return getattr(functional, activation)(values)
    return functional.gelu(values, approximate=activation == "gelu_tanh")


def _dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    return functional.dropout(values, rate) if training and rate else values
