"""Read a model's config, whoever wrote it, into PaddleNLP's key names."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from compression_core.errors import InputError
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.families import FAMILIES, HEAD_KINDS, Family, require_family

FORMAT_VERSION = 1
"""Of our own checkpoints."""

CONFIG_FILES = ("config.json", "model_config.json")
ADAPTER_CONFIG = "adapter_config.json"
CROSS_ENCODER_FILE, CROSS_ENCODER_KEY = "config_sentence_transformers.json", "sentence_transformers"
ACTIVATIONS: dict[str, Literal["gelu", "gelu_tanh", "relu"]] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
DEFAULTS = {
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "initializer_range": 0.02,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
    "pool_act": "tanh",
    "classifier_dropout": None,
}
_PADDLENLP_KEYS = ("pool_act", "task_id", "fuse")  # which transformers keeps in a config, but does not read
_REFUSED_KEYS = {
    "auto_map": "it names code of the model's own, which Slimline does not run; remove it if the model works "
    "in transformers without trust_remote_code",
    "quantization_config": "the weights are quantised already; use the float model that they were made from",
    "transformers_weights": "weights are read only under their usual names; rename the file, and remove the key",
}


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a model's file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}); copy or download it again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object; copy or download it again")
    return content


def read_config(folder: Path, replacement: Path | None = None) -> tuple[Family, dict[str, Any]]:
    """Return the family and the normalised config of the model in `folder`, or those in the file `replacement`."""
    path = replacement or next((folder / name for name in CONFIG_FILES if (folder / name).is_file()), None)
    if path is None:
        steps = sorted((inner.name for inner in folder.glob("checkpoint-*")), key=lambda name: (len(name), name))
        remedy = f"give --model_subfolder {steps[-1]}" if steps else "pass the folder that the model was saved to"
        raise InputError(f"{folder} has no config.json; {remedy}")
    raw = _flattened(read_json(path))
    version = raw.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this Slimline reads up to {FORMAT_VERSION}; upgrade Slimline"
        )
    if "format_version" in raw and "stack" not in raw:
        raise InputError(f"{folder} holds a model for serving only; pass the model that it was made from")
    class_start = re.split(r"For[A-Z]|Model$|Discriminator$", _architecture(raw))[0]
    family = require_family(str(raw.get("model_type") or class_start), str(path))
    if "head_act" in raw:  # a checkpoint or a cut of ours, whose tokenizer.json has every setting applied
        raw["tokenizer_class"] = "PreTrainedTokenizerFast"
    return family, normalise(raw, family, str(path))


def normalise(raw: Mapping[str, Any], family: Family, origin: str) -> dict[str, Any]:
    """Return the config with PaddleNLP's key names and every default, or refuse a variant that we lack."""
    for key, reason in _REFUSED_KEYS.items():
        value = raw.get(key)
        # PaddleNLP writes a quantization_config for a float model too, with no algorithm.
        if value and not (isinstance(value, dict) and value.get("weight_quantize_algo", "") is None):
            raise InputError(f"{origin}: {key} is not supported, since {reason}")
    given = {key: value for key, value in raw.items() if value is not None and key not in _ignored(raw, family)}
    given = {ours: given.pop(theirs) for theirs, ours in family.config_names.items() if theirs in given} | given
    config = {**DEFAULTS, **family.defaults, **given, **family.constants, "model_type": family.name}
    for key in SIZES:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise InputError(f"{origin}: {key} is missing, or not a positive whole number; restore it")
    config.setdefault("intermediate_size", 4 * config["hidden_size"])
    unsupported = {
        "position_embedding_type": config.get("position_embedding_type", "absolute") != "absolute",
        "hidden_act": str(config["hidden_act"]) not in ACTIVATIONS,
        "num_attention_heads": config["hidden_size"] % config["num_attention_heads"],
        "layer_norm_eps": not (isinstance(config["layer_norm_eps"], int | float) and config["layer_norm_eps"] <= 1e-3),
        **{key: config.get(key) for key in ("pruned_heads", "is_decoder", "is_causal", "add_cross_attention", "fuse")},
        **(_unsupported_layers(config) if family.encoder and "stack" not in config else {}),
    }
    if variant := next((key for key, found in unsupported.items() if found), None):
        raise InputError(
            f"{origin}: {variant} = {json.dumps(config[variant])} is not supported; use a plain, unpruned encoder "
            "with its family's positions, heads that divide the hidden size, an epsilon up to 0.001, and GELU or ReLU"
        )
    # ELECTRA's sequence classifier has a GELU in Hugging Face, and the encoder's activation in PaddleNLP.
    paddle_relu = config["hidden_act"] == "relu" and "paddlenlp_version" in raw
    config.setdefault("head_act", "relu" if paddle_relu else "gelu")
    return config


def _unsupported_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by key, whether a family with layers of its own has a variant of them that we lack."""
    hidden, ropes = config["hidden_size"], config.get("rope_parameters", {}).values()
    head_size = hidden // config["num_attention_heads"]
    return {
        "head_act": config.get("head_act", "gelu") not in ("gelu", "relu", "tanh", "silu"),
        "classifier_pooling": config.get("classifier_pooling", "cls") not in ("cls", "mean"),
        "rope_scaling": config.get("rope_scaling"),
        "rope_parameters": any(not isinstance(r, dict) or r.get("rope_type", "default") != "default" for r in ropes),
        "embedding_size": config.get("embedding_size", hidden) != hidden,
        "attention_head_size": config.get("attention_head_size", head_size) != head_size,
        "conv_groups": config.get("conv_groups", 1) != 1,
        "conv_act": config.get("conv_act", "tanh") not in ("gelu", "tanh"),
    }


def cross_encoder_settings(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's entry for a `CrossEncoder`'s activation, wherever sentence-transformers saved that."""
    saved = read_json(folder / CROSS_ENCODER_FILE) if (folder / CROSS_ENCODER_FILE).is_file() else {}
    named = (place.get("activation_fn") for place in (saved, config.get(CROSS_ENCODER_KEY, {})))
    activation = next(filter(None, named), config.get("sbert_ce_default_activation_function"))
    return {CROSS_ENCODER_KEY: {"activation_fn": activation}} if activation else {}


def network_settings(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Return the entries of a normalised config that the family's network is built from."""
    keys = (*SIZES, "intermediate_size", "head_act", *DEFAULTS, *family.defaults, *family.constants)
    # A student has the embeddings of its own kind, in any family.
    own = ("resized", "embedding_size", "position_biased_input") if config.get("resized") else ()
    return {key: config[key] for key in (*keys, *own) if key in config}


def read_encoder_config(config: Mapping[str, Any]) -> EncoderConfig:
    """Return the sizes of the encoder: as our checkpoint records them, or the same for every layer."""
    if stack := config.get("stack"):
        return EncoderConfig(**stack | {key: tuple(value) for key, value in stack.items() if isinstance(value, list)})
    family = FAMILIES.get(config["model_type"])
    return EncoderConfig(
        hidden_size=config["hidden_size"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        heads=(config["num_attention_heads"],) * config["num_hidden_layers"],
        neurons=(config["intermediate_size"],) * config["num_hidden_layers"],
        activation=ACTIVATIONS[config["hidden_act"]],
        norm_epsilon=config["layer_norm_eps"],
        dropout=config["hidden_dropout_prob"],
        attention_dropout=config["attention_probs_dropout_prob"],
        **(family.encoder(config) if family and family.encoder else {}),
    )


def head_kind(config: Mapping[str, Any]) -> str | None:
    """Return the kind of the trained head, or None for a bare or pretraining checkpoint."""
    if "head_kind" in config:
        return config["head_kind"]
    return next((kind for kind in HEAD_KINDS if _architecture(config).endswith(f"For{kind}")), None)


def check_head_is_named(config: Mapping[str, Any], family: Family, weights: Iterable[str], origin: str) -> None:
    """Stop if the weights with these names hold a trained head, but the config does not say of which kind."""
    if names_its_class(config):
        return
    if found := next((name for name in weights if name.startswith(("classifier.", "qa_outputs."))), None):
        kinds = ", ".join(f"{family.classes}For{kind}" for kind in HEAD_KINDS)
        raise InputError(
            f'{origin} has a trained head ({found}), but its config has no "architectures" to say of which kind. '
            f'Add "architectures": ["..."] to config.json, with one of {kinds}, '
            f"or with {family.classes}Model to train a new head"
        )


def names_its_class(config: Mapping[str, Any]) -> bool:
    """Tell whether a config says which head the model has, or that it has none."""
    return "head_kind" in config or bool(_architecture(config))


def head_outputs(shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    """Return how many outputs the classifier has among the weights with these shapes."""
    return next((shapes[name][0] for name in ("classifier.out_proj.bias", "classifier.bias") if shapes.get(name)), None)


def label_names(config: Mapping[str, Any], outputs: int | None = None) -> tuple[str, ...]:
    """Return the trained head's labels, by id: one for each of its `outputs`, where that number is known."""
    if "labels" in config and "head_kind" in config:
        return tuple(config["labels"])
    if head_kind(config) in (None, "QuestionAnswering"):
        return ()
    names = {str(index): str(name) for index, name in config.get("id2label", {}).items()}
    names = names or {str(index): name for name, index in config.get("label2id", {}).items()}
    if outputs == 1 and names.keys() == {"0", "1"} and names["1"] != "LABEL_1":
        return (names["1"],)  # one logit for two classes is that of the second
    count = outputs or len(names) or config.get("num_labels") or config.get("num_classes") or 2
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))


def _ignored(raw: Mapping[str, Any], family: Family) -> tuple[str, ...]:
    """Return the keys that have no effect in the library that wrote a config."""
    theirs = "transformers_version" in raw or family.config_names.keys() & raw.keys()
    return (*_PADDLENLP_KEYS, *family.ignored_keys) if theirs and "paddlenlp_version" not in raw else ()


def _architecture(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _flattened(raw: dict[str, Any]) -> dict[str, Any]:
    """Return a config of PaddleNLP's legacy kind, a record of constructor calls, as a plain one."""
    if "init_class" not in raw:
        return raw
    flat: dict[str, Any] = {"paddlenlp_version": "legacy"}
    for argument in [*raw.get("init_args", []), *raw.values()]:
        if isinstance(argument, dict) and "init_class" in argument:  # the call that made the bare model
            flat.update(argument)
    counts = [argument for argument in raw.get("init_args", []) if isinstance(argument, int)]
    if counts:
        flat["num_classes"] = counts[0]
    flat.update(raw, architectures=[raw["init_class"]])
    return {key: value for key, value in flat.items() if key not in ("init_args", "init_class", "dropout")}
