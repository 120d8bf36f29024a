"""The model families, as data. No algorithm asks which one it is working on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from compression_core.errors import InputError
from compression_core.models import conversions

HEAD_KINDS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
"""The heads that every family has, by the end of their class names."""

WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"
"""Every family has this weight. What comes before it in a name is the path to the backbone."""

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
MPNET_NAMES = {
    **{f"attention.attn.{part}.": f"self_attn.{part}_proj." for part in "qkv"},
    "attention.attn.o.": "self_attn.out_proj.",
    "attention.LayerNorm.": "norm1.",
    **BERT_NAMES,
}
DEBERTA_NAMES = {
    **{f"attention.self.{part}_proj.": f"self_attn.{part[0]}_proj." for part in ("query", "key", "value")},
    **{f"attention.self.pos_{part}_proj.": f"self_attn.pos_{part[0]}_proj." for part in ("query", "key")},
    "conv.LayerNorm.": "conv.norm.",
    **BERT_NAMES,
}
MODERNBERT_NAMES = {
    "encoder.layers.": "layers.",  # so that our own names come out as they were
    "layers.": "encoder.layers.",
    "attn.Wqkv.": "self_attn.qkv.",
    "attn.Wo.": "self_attn.out_proj.",
    "attn_norm.": "norm1.",
    "mlp.Wo.": "linear2.",
    "mlp_norm.": "norm2.",
    "final_norm.": "encoder.norm.",
    "tok_embeddings.": "word_embeddings.",
    "embeddings.norm.": "embeddings.layer_norm.",
}
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class Family:
    """How one family of encoders differs from BERT. `register_family` makes its checkpoints loadable.

    A head is a list of steps on the last layer's output: "first" (take position 0), "pooler" (take the pooler's
    output), "mean" (of the real positions), "dropout", "tanh", "relu", "gelu", "head_act" or "classifier_pooling" (the
    step under that key of the config), or else the name of a linear layer, or of a norm if it ends in "norm". The last
    linear layer gives the logits.

    With `embedding_size` among its `defaults`, a family has an embedding projection, as ELECTRA has.
    """

    name: str  # its `model_type`
    classes: str  # the start of its class names in `architectures`, as in `Bert` + `ForTokenClassification`
    aliases: tuple[str, ...] = ()  # PaddleNLP's other classes with the same arithmetic
    weight_names: Mapping[str, str] = field(default_factory=lambda: BERT_NAMES)
    config_names: Mapping[str, str] = field(default_factory=dict)  # its config's keys to BERT's
    ignored_keys: tuple[str, ...] = ()  # BERT's keys that Hugging Face's class for this family does not read
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys that a config leaves out
    constants: Mapping[str, Any] = field(default_factory=dict)  # for the keys that no config can change
    tokenizer_class: str = "BertTokenizer"  # where the model's files name none
    positions_after_padding: bool = False  # the first position's row is `pad_token_id` + 1
    pooler: bool = True  # whether the backbone that a custom head is given has one
    sequence_head: tuple[str, ...] = ("pooler", "dropout", "classifier")
    token_head: tuple[str, ...] = ("dropout", "classifier")
    span_head: tuple[str, ...] = ("classifier",)
    pretrained_head: tuple[str, ...] = ()  # how the names start of the pretraining weights that a new head keeps
    prefix: str = ""  # the backbone's name, where that is not `classes` in lower case
    # Where its layers are not BERT's: the config -> further fields of `EncoderConfig`; and a function that changes
    # (the backbone's renamed weights, the head's) to suit, in place, given the config.
    encoder: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    convert: Callable[[Any, Any, Mapping[str, Any]], None] | None = None

    @property
    def backbone_name(self) -> str:
        """What the backbone is called in a network with a head, as in `bert.embeddings`."""
        return self.prefix or self.classes.lower()

    def renamed(self, name: str) -> str:
        """Return PaddleNLP's name for a weight of Hugging Face's."""
        for theirs, ours in self.weight_names.items():
            name = name.replace(theirs, ours)
        path, dot, last = name.rpartition(".")
        return path + dot + _OLD_NORM_NAMES.get(last, last)

    def head_steps(self, kind: str) -> tuple[str, ...]:
        """Return the steps of one of the `HEAD_KINDS`."""
        return (self.sequence_head, self.token_head, self.span_head)[HEAD_KINDS.index(kind)]


BERT = Family("bert", "Bert", aliases=("PPMiniLM",))
DISTILBERT = Family(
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
        *("hidden_act", "intermediate_size", "layer_norm_eps", "position_embedding_type", "is_decoder"),
        *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "add_cross_attention"),
    ),
    constants={"type_vocab_size": 0},
    pooler=False,
    sequence_head=("first", "pre_classifier", "relu", "dropout", "classifier"),
    span_head=("dropout", "classifier"),
)
ROBERTA = Family(
    "roberta",
    "Roberta",
    defaults={"pad_token_id": 1},
    constants={"pool_act": "tanh"},
    tokenizer_class="RobertaTokenizer",
    positions_after_padding=True,
    sequence_head=("dropout", "first", "dropout", "classifier.dense", "tanh", "dropout", "classifier.out_proj"),
)
XLM_ROBERTA = replace(ROBERTA, name="xlm-roberta", tokenizer_class="XLMRobertaTokenizer")
CAMEMBERT = replace(ROBERTA, name="camembert", tokenizer_class="CamembertTokenizer")
MPNET = Family(
    "mpnet",
    "MPNet",
    weight_names=MPNET_NAMES,
    ignored_keys=("position_embedding_type",),
    defaults={"pad_token_id": 1},
    constants={"type_vocab_size": 0},
    tokenizer_class="MPNetTokenizer",
    positions_after_padding=True,
    pooler=False,
    sequence_head=ROBERTA.sequence_head[1:],
    encoder=conversions.mpnet_encoder,
    convert=conversions.mpnet_weights,
)
DEBERTA = Family(
    "deberta-v2",
    "DebertaV2",
    weight_names=DEBERTA_NAMES,
    config_names={"pooler_hidden_act": "head_act", "cls_dropout": "classifier_dropout"},
    ignored_keys=("position_embedding_type",),
    defaults={"type_vocab_size": 0, "layer_norm_eps": 1e-7, "position_biased_input": True},
    tokenizer_class="DebertaV2Tokenizer",
    pooler=False,
    sequence_head=("first", "pooler.dense", "head_act", "dropout", "classifier"),
    prefix="deberta",
    encoder=conversions.deberta_encoder,
    convert=conversions.deberta_weights,
)
"""DeBERTa-v3 is of this family too."""
_MODERNBERT_HEAD = ("head.dense", "head_act", "head.norm", "dropout", "classifier")
MODERNBERT = Family(
    "modernbert",
    "ModernBert",
    weight_names=MODERNBERT_NAMES,
    config_names={
        "hidden_activation": "hidden_act",
        "norm_eps": "layer_norm_eps",
        "mlp_dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "classifier_activation": "head_act",
    },
    ignored_keys=("hidden_act", "layer_norm_eps", "position_embedding_type"),
    defaults={
        "layer_norm_eps": 1e-5,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "classifier_pooling": "cls",
        "position_biased_input": False,
    },
    constants={"type_vocab_size": 0},
    tokenizer_class="PreTrainedTokenizerFast",
    pooler=False,
    sequence_head=("classifier_pooling", *_MODERNBERT_HEAD),
    token_head=_MODERNBERT_HEAD,
    span_head=_MODERNBERT_HEAD,
    pretrained_head=("head.",),
    prefix="model",
    encoder=conversions.modernbert_encoder,
    convert=conversions.modernbert_weights,
)
ERNIE = Family(
    "ernie",
    "Ernie",
    defaults={"use_task_id": False, "task_type_vocab_size": 3, "task_id": 0},
    constants={"pool_act": "tanh"},
)
ELECTRA = Family(
    "electra",
    "Electra",
    defaults={"embedding_size": 128},
    pooler=False,
    sequence_head=("first", "dropout", "classifier.dense", "head_act", "dropout", "classifier.out_proj"),
)
TINYBERT = Family("tinybert", "TinyBert", sequence_head=("pooler", "relu", "classifier"))
"""PaddleNLP's. Hugging Face's TinyBERT is a BERT."""

OWN_NETWORK = Family("own", "")
"""A live network of no known family, which only its own class can build again."""

_BUILT_IN = BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, CAMEMBERT, ERNIE, ELECTRA, TINYBERT, MPNET, DEBERTA, MODERNBERT
FAMILIES = {family.name: family for family in _BUILT_IN}


def register_family(family: Family) -> None:
    """Let this process open the checkpoints whose `model_type` is `family.name`, in place of any family so named."""
    FAMILIES[family.name] = family


def find_family(model_type: str) -> Family | None:
    """Return the family of a `model_type`, or of the start of a class name."""
    by_name = {_letters(name): family for family in FAMILIES.values() for name in (family.name, *family.aliases)}
    return by_name.get(_letters(model_type))


def require_family(model_type: str, origin: str) -> Family:
    """Return the family of a `model_type` that was read from `origin`."""
    if family := find_family(model_type):
        return family
    supported = ", ".join(FAMILIES)
    found = f'the model type "{model_type}" is not supported' if model_type else "it names no model_type"
    raise InputError(f"{origin}: {found}; use a model of one of these families: {supported}")


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
