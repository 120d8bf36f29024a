"""The model families, as data. No algorithm asks which one it is working on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from compression_core.errors import InputError

HEAD_KINDS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
"""The heads that every family has, by the end of their class names."""

WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"
"""Every family has this weight. What comes before it in a name is the path to the bare model."""

# Parts of Hugging Face's weight names, and PaddleNLP's for the same. They are replaced in this order.
BERT_NAMES = {
    "encoder.layer.": "encoder.layers.",
    "attention.self.query.": "self_attn.q_proj.",
    "attention.self.key.": "self_attn.k_proj.",
    "attention.self.value.": "self_attn.v_proj.",
    "attention.output.dense.": "self_attn.out_proj.",
    "attention.output.LayerNorm.": "norm1.",
    "intermediate.dense.": "linear1.",
    "output.dense.": "linear2.",
    "output.LayerNorm.": "norm2.",
    "embeddings.LayerNorm.": "embeddings.layer_norm.",
    "qa_outputs.": "classifier.",
}
DISTILBERT_NAMES = {
    "transformer.layer.": "encoder.layers.",
    "attention.q_lin.": "self_attn.q_proj.",
    "attention.k_lin.": "self_attn.k_proj.",
    "attention.v_lin.": "self_attn.v_proj.",
    "attention.out_lin.": "self_attn.out_proj.",
    "sa_layer_norm.": "norm1.",
    "ffn.lin1.": "linear1.",
    "ffn.lin2.": "linear2.",
    "output_layer_norm.": "norm2.",
    "embeddings.LayerNorm.": "embeddings.layer_norm.",
    "qa_outputs.": "classifier.",
}


@dataclass(frozen=True)
class Family:
    """How one family differs from BERT."""

    name: str  # its `model_type`
    classes: str  # the start of the PaddleNLP classes that run it, as in `Bert` + `Model`
    aliases: tuple[str, ...] = ()  # PaddleNLP's other classes with the same arithmetic
    weight_names: Mapping[str, str] = field(default_factory=lambda: BERT_NAMES)
    config_names: Mapping[str, str] = field(default_factory=dict)  # Hugging Face's keys to PaddleNLP's
    ignored_keys: tuple[str, ...] = ()  # BERT's keys that Hugging Face's class for this family does not read
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys that a config leaves out
    positions_after_padding: bool = False  # the first position's row is `pad_token_id` + 1
    implicit_ids: tuple[str, ...] = ()  # the ids that its embeddings make up in a way that cannot be traced
    unused_layers: tuple[str, ...] = ()  # of the bare model; only its pretraining reads them


_ROBERTA = Family(
    "roberta", "Roberta", defaults={"pad_token_id": 1}, positions_after_padding=True, implicit_ids=("token_type_ids",)
)
FAMILIES = (
    Family("bert", "Bert", aliases=("PPMiniLM",)),
    Family(
        "distilbert",
        "DistilBert",
        weight_names=DISTILBERT_NAMES,
        config_names={
            "dim": "hidden_size",
            "hidden_dim": "intermediate_size",
            "n_layers": "num_hidden_layers",
            "n_heads": "num_attention_heads",
            "activation": "hidden_act",
            "dropout": "hidden_dropout_prob",
            "attention_dropout": "attention_probs_dropout_prob",
        },
        ignored_keys=(
            *("hidden_act", "intermediate_size", "layer_norm_eps", "type_vocab_size", "position_embedding_type"),
            *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"),
            *("is_decoder", "add_cross_attention"),
        ),
        defaults={"type_vocab_size": 0},
    ),
    _ROBERTA,
    replace(_ROBERTA, name="xlm-roberta"),
    Family(
        "ernie",
        "Ernie",
        defaults={"use_task_id": False, "task_type_vocab_size": 3, "task_id": 0},
        implicit_ids=("position_ids", "token_type_ids", "task_type_ids"),
    ),
    Family("electra", "Electra", defaults={"embedding_size": 128}),
    # Hugging Face's TinyBERT is a BERT. PaddleNLP's has a ReLU before its sequence classifier.
    Family("tinybert", "TinyBert", unused_layers=("fit_dense", "fit_denses")),
)

OWN_NETWORK = Family("own", "")
"""A live network of no known family, which only its own class can build again."""


def find_family(model_type: str) -> Family | None:
    """Return the family of a `model_type`, or of the start of a class name."""
    wanted = _letters(model_type)
    return next((f for f in FAMILIES if wanted in map(_letters, (f.name, *f.aliases))), None)


def require_family(model_type: str, origin: str) -> Family:
    """Return the family of a `model_type` that was read from `origin`."""
    if family := find_family(model_type):
        return family
    supported = ", ".join(family.name for family in FAMILIES)
    found = f'the model type "{model_type}" is not supported' if model_type else "it names no model_type"
    raise InputError(f"{origin}: {found}; use a model of one of these families: {supported}")


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
