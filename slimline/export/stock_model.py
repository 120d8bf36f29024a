"""A checkpoint as one of transformers' own architectures, whose layers are all of one size."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from compression_core.errors import InputError
from compression_core.models.config import CROSS_ENCODER_KEY, network_settings
from compression_core.models.families import HEAD_KINDS
from compression_core.models.source import Source
from compression_core.models.weights import as_float32
from slimline.export.hf_files import CLASSES, class_config, write_tokenizer_files
from slimline.storage.output_folder import write_json

REMEDY = "--strategy prune or --strategy dynabert, with or without ptq, makes a model that does"
_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu"}
_OURS_ALONE = ("resized", "head_act", "pool_act", "task_id", "position_biased_input")


def check_fit(source: Source) -> None:
    """Stop unless padding with zeros makes the model one that transformers has a class for."""
    encoder, config, family = source.encoder_config, source.config, source.family
    plain_head = config.get("pool_act") == "tanh" and (family.name != "electra" or config["head_act"] == "gelu")
    if family.name not in CLASSES or source.head_kind not in (*HEAD_KINDS, None) or not plain_head:
        raise InputError(f"transformers has no class for {source.name}, with its family and head; serve best/ instead")
    if family.convert or encoder.has_relative_positions:
        raise InputError(f"{source.name} has relative positions, which export-hf cannot write; serve best/ instead")
    hidden, most_heads = encoder.hidden_size, max(encoder.heads)
    misfits = {
        "has token pruning": encoder.gates,
        "has layers that update only the first token": encoder.first_layers,
        "has routed FFNs": any(encoder.forks),
        f"has up to {most_heads} heads of size {encoder.head_size} on a hidden size of {hidden}": (
            hidden % encoder.head_size or most_heads * encoder.head_size > hidden
        ),
        "has the norms or the embedding projection of another family": (
            encoder.pre_norm
            or encoder.final_norm
            or (family.name != "electra" and config.get("embedding_size", hidden) != hidden)
            or (family.name == "distilbert" and encoder.norm_epsilon != 1e-12)
        ),
    }
    if reasons := [reason for reason, found in misfits.items() if found]:
        raise InputError(f"{source.name} {' and '.join(reasons)}, so it fits no stock architecture; {REMEDY}")


def write_stock_model(folder: Path, source: Source, *, pruned_heads: bool) -> None:
    """Write the weights, the config and the tokenizer. Missing heads are zeros, or else listed as `pruned_heads`."""
    encoder = source.encoder_config
    full, neurons = encoder.hidden_size // encoder.head_size, max(*encoder.neurons, 1)
    heads = [max(count, 1) if pruned_heads else full for count in encoder.heads]
    config = _config(source, full, neurons)
    if pruned := {str(layer): [*range(count, full)] for layer, count in enumerate(heads) if count < full}:
        config["pruned_heads"] = pruned
    weights = {_their_name(name, source): array for name, array in _padded_weights(source, heads, neurons).items()}
    turned = {name: as_float32(array if "embeddings." in name else array.T) for name, array in weights.items()}
    save_file(turned, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer_files(folder, source, source.input_names, source.default_length)
    write_json(folder / "config.json", config)


def _config(source: Source, heads: int, neurons: int) -> dict[str, Any]:
    encoder, family = source.encoder_config, source.family
    config = network_settings(source.config, family) | class_config(source, source.head_kind, source.labels)
    config |= {
        "hidden_size": encoder.hidden_size,
        "num_hidden_layers": len(encoder.heads),
        "num_attention_heads": heads,
        "intermediate_size": neurons,
        "hidden_act": _ACTIVATIONS[encoder.activation],
        "layer_norm_eps": encoder.norm_epsilon,
        "pad_token_id": source.pad_token_id,
    }
    # One output is a regression to a checkpoint that does not say; a pipeline then gives its sigmoid.
    if source.problem_type and not (len(source.labels) == 1 and CROSS_ENCODER_KEY in config):
        config["problem_type"] = source.problem_type
    names = {ours: theirs for theirs, ours in family.config_names.items()}
    return {names.get(key, key): value for key, value in config.items() if key not in _OURS_ALONE}


def _padded_weights(source: Source, heads: list[int], neurons: int) -> dict[str, np.ndarray]:
    """Return the network's weights, with so many heads in each layer and so many neurons in all."""
    stored, encoder = source.weights(), source.encoder_config
    bare, hidden = {name: as_float32(array) for name, array in stored.bare.items()}, encoder.hidden_size
    for layer, count in enumerate(heads):
        size, shapes = count * encoder.head_size, {"linear2.weight": (neurons, hidden)}
        widths = {f"self_attn.{part}_proj": size for part in "qkv"} | {"linear1": neurons}
        for linear, width in widths.items():
            shapes |= {f"{linear}.weight": (hidden, width), f"{linear}.bias": (width,)}  # type: ignore[dict-item]
        for part, shape in (shapes | {"self_attn.out_proj.weight": (size, hidden)}).items():
            kept = bare.get(name := f"encoder.layers.{layer}.{part}", np.zeros([0] * len(shape), np.float32))
            bare[name] = np.pad(kept, [(0, wanted - has) for wanted, has in zip(shape, kept.shape, strict=True)])
    if (tasks := "embeddings.task_type_embeddings.weight") in bare:  # transformers reads the first row
        bare[tasks] = np.roll(bare[tasks], -source.config["task_id"], axis=0)
    if source.head_kind and "pooler" not in source.family.head_steps(source.head_kind):
        bare = {name: array for name, array in bare.items() if not name.startswith("pooler.")}
    prefix = f"{source.family.backbone_name}." if source.head_kind else ""
    return {prefix + name: array for name, array in bare.items()} | (stored.head if source.head_kind else {})


def _their_name(name: str, source: Source) -> str:
    for theirs, ours in source.family.weight_names.items():
        if theirs != "qa_outputs." or source.head_kind == "QuestionAnswering":
            name = name.replace(ours, theirs)
    return name
