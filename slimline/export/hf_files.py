"""What Hugging Face's loaders need in a folder besides the weights: the model's class, and its tokenizer's files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compression_core.models.config import CROSS_ENCODER_KEY
from compression_core.models.families import HEAD_KINDS
from compression_core.models.source import Source
from compression_core.models.tokenizer import special_tokens, write_tokenizer
from slimline.storage.output_folder import write_json

CLASSES = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "ernie": "Ernie",
    "electra": "Electra",
    "camembert": "Camembert",
    "mpnet": "MPNet",
    "deberta-v2": "DebertaV2",
    "modernbert": "ModernBert",
}
"""The families that transformers has, with the start of their class names."""


def class_config(source: Source, head_kind: str | None, labels: Sequence[str]) -> dict[str, Any]:
    """Return the keys that name a model's class and labels. A graph of any other family loads as a BERT's."""
    model_type = source.family.name if source.family.name in CLASSES else "bert"
    config = {
        "model_type": model_type,
        "architectures": [CLASSES[model_type] + (f"For{head_kind}" if head_kind in HEAD_KINDS else "Model")],
        **{key: source.config[key] for key in ("vocab_size", "max_position_embeddings", "type_vocab_size")},
    }
    if labels:
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if CROSS_ENCODER_KEY in source.config and len(labels) == len(source.labels):
        config[CROSS_ENCODER_KEY] = source.config[CROSS_ENCODER_KEY]
    return config


def write_tokenizer_files(folder: Path, source: Source, inputs: Sequence[str], max_length: int) -> None:
    """Write the tokenizer under the base class, since a family's own would overrule it, as by lower-casing."""
    tokenizer = source.tokenizer
    tokens = {f"{role}_token": token for role, token in special_tokens(tokenizer, {}).items()}
    added = tokenizer.encode("").tokens  # at least one, since a tokenizer that adds none is refused
    tokens |= {"cls_token": added[0], "sep_token": added[-1], "pad_token": tokenizer.id_to_token(source.pad_token_id)}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": list(inputs),
        "model_max_length": max_length,
        "truncation_side": source.truncation_side,
        "padding_side": "right",
        "add_prefix_space": getattr(tokenizer.pre_tokenizer, "add_prefix_space", False),
    }
    write_tokenizer(folder, tokenizer)
    write_json(folder / "tokenizer_config.json", settings | tokens)
    write_json(folder / "special_tokens_map.json", tokens)
