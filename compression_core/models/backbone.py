"""The network around the encoder, built from a `Family` and a config. Its weights have PaddleNLP's names."""

from __future__ import annotations

from operator import attrgetter
from types import SimpleNamespace

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from compression_core.models.encoder import Encoder
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.families import Family
from compression_core.models.layers import LayerNorm

_OPERATIONS = {
    "first": lambda states: states[:, 0],
    "tanh": paddle.tanh,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}
"""The steps of a head that have no weights."""

_FROM_CONFIG = ("head_act", "classifier_pooling")


class Embeddings(nn.Layer):
    """The normalised sum of the word and position embeddings, and of those for any token and task types."""

    def __init__(self, family: Family, config: SimpleNamespace) -> None:
        super().__init__()
        self.config, self.positions_after_padding = config, family.positions_after_padding
        self.first_position = config.pad_token_id + 1 if family.positions_after_padding else 0
        self.width = getattr(config, "embedding_size", config.hidden_size)
        self.word_embeddings = self._matrix(config.vocab_size)
        has_positions = getattr(config, "position_biased_input", True)
        self.position_embeddings = self._matrix(config.max_position_embeddings) if has_positions else None
        self.token_type_embeddings = self._matrix(config.type_vocab_size) if config.type_vocab_size else None
        has_tasks = getattr(config, "use_task_id", False)
        self.task_type_embeddings = self._matrix(config.task_type_vocab_size) if has_tasks else None
        self.layer_norm = LayerNorm(self.width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None) -> Tensor:
        return self.dropout(self.layer_norm(self.summed(input_ids, token_type_ids)))

    def summed(self, input_ids: Tensor, token_type_ids: Tensor | None) -> Tensor:
        # Ids are made from tensors and not from Python shapes, in which a traced free axis is -1.
        zeros = paddle.zeros_like(input_ids, dtype="int64")
        if self.positions_after_padding:
            real = (input_ids != self.config.pad_token_id).astype("int64")
            positions = paddle.cumsum(real, axis=1) * real + self.config.pad_token_id
        else:
            positions = paddle.cumsum(zeros + 1, axis=1) - 1
        total = self.word_embeddings(input_ids)
        if self.position_embeddings is not None:
            total = total + self.position_embeddings(positions)
        if self.token_type_embeddings is not None:
            total = total + self.token_type_embeddings(zeros if token_type_ids is None else token_type_ids)
        if self.task_type_embeddings is not None:
            total = total + self.task_type_embeddings(zeros + self.config.task_id)
        return total

    def _matrix(self, rows: int) -> nn.Embedding:
        """Return an embedding matrix of zeros, which is quicker to make than a random one."""
        return nn.Embedding(rows, self.width, weight_attr=nn.initializer.Constant(0.0))


class Pooler(nn.Layer):
    """A linear layer on the first position, with a tanh unless the config's `pool_act` says otherwise."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.dense = _random_linear(config, config.hidden_size)
        self.activation = nn.Tanh() if config.pool_act == "tanh" else nn.Identity()

    def forward(self, states: Tensor) -> Tensor:
        return self.activation(self.dense(states[:, 0]))


class Backbone(nn.Layer):
    """A model without its head: embeddings, their projection if they are narrower, the encoder, and any pooler."""

    def __init__(self, family: Family, config: SimpleNamespace, encoder: EncoderConfig, *, pooler: bool) -> None:
        super().__init__()
        self.family, self.config = family, config
        self.embeddings = Embeddings(family, config)
        width, hidden_size = self.embeddings.width, config.hidden_size
        self.embeddings_project = nn.Linear(width, hidden_size) if width != hidden_size else None
        self.encoder = Encoder(encoder)
        self.pooler = Pooler(config) if pooler else None

    def forward(
        self, input_ids: Tensor, *, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the last layer [batch, length, hidden]; with a pooler, that and its output [batch, hidden]."""
        mask = input_ids != self.config.pad_token_id if attention_mask is None else attention_mask
        embedded = self.embeddings(input_ids, token_type_ids)
        if self.embeddings_project is not None:
            embedded = self.embeddings_project(embedded)
        states = self.encoder(embedded, mask.astype("int64"))
        return states if self.pooler is None else (states, self.pooler(states))


class TaskNetwork(nn.Layer):
    """A backbone with one of the built-in heads, which runs the steps that the family lists for it."""

    def __init__(self, backbone: Backbone, kind: str) -> None:
        super().__init__()
        config, family = backbone.config, backbone.family
        self.kind, self.backbone_name = kind, family.backbone_name
        steps = [vars(config)[step] if step in _FROM_CONFIG else step for step in family.head_steps(kind)]
        self.steps = ["first" if step == "cls" else step for step in steps]
        self.pools_by_mean = "mean" in self.steps
        self.add_sublayer(self.backbone_name, backbone)
        rate = config.classifier_dropout
        self.dropout = nn.Dropout(config.hidden_dropout_prob if rate is None else rate)
        *hidden, last = (step for step in self.steps if step not in ("pooler", "mean", "dropout", *_OPERATIONS))
        for name in hidden:
            size, is_norm = config.hidden_size, name.endswith("norm")
            _add_nested(self, name, LayerNorm(size, config.layer_norm_eps) if is_norm else _random_linear(config, size))
        _add_nested(self, last, _random_linear(config, 2 if kind == "QuestionAnswering" else config.num_labels))

    def forward(
        self, input_ids: Tensor, *, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits; for question answering, those of the start and those of the end."""
        backbone = getattr(self, self.backbone_name)
        encoded = backbone(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        values = encoded if backbone.pooler is None else encoded[0]
        for step in self.steps:
            if step == "pooler":
                values = encoded[1]
            elif step == "mean":
                real = input_ids != backbone.config.pad_token_id if attention_mask is None else attention_mask
                weights = real.astype("float32").unsqueeze(2)
                values = (values * weights).sum(axis=1) / weights.sum(axis=1)
            elif step in _OPERATIONS:
                values = _OPERATIONS[step](values)
            else:
                values = attrgetter(step)(self)(values)
        return (values[:, :, 0], values[:, :, 1]) if self.kind == "QuestionAnswering" else values


def find_backbone(network: nn.Layer) -> Backbone:
    return next(layer for layer in network.sublayers() if isinstance(layer, Backbone))


def _random_linear(config: SimpleNamespace, outputs: int) -> nn.Linear:
    return nn.Linear(config.hidden_size, outputs, weight_attr=nn.initializer.Normal(std=config.initializer_range))


def _add_nested(parent: nn.Layer, name: str, layer: nn.Layer) -> None:
    """Add `layer` under a name such as `classifier.dense`."""
    *path, last = name.split(".")
    for step in path:
        parent = getattr(parent, step) if hasattr(parent, step) else parent.add_sublayer(step, nn.Layer())
    parent.add_sublayer(last, layer)
