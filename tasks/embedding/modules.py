"""The modules that sentence-transformers runs after the encoder: reading them, and writing them for `best/`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.models.config import read_json
from compression_core.models.source import Source
from compression_core.models.weights import as_float32, read_arrays
from compression_core.terminal import warn

HEAD = "SentenceEmbedding"
ACTIVATIONS = {"Identity": "linear", **dict.fromkeys(("Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"), "activation")}
"""With the module of `torch.nn.modules` that each is in."""

POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"

Weights = dict[str, np.ndarray]
"""Those of the Dense modules, by their names in the network, as [inputs, outputs]."""


def read_modules(source: Source) -> tuple[dict[str, Any], Weights]:
    """Return the head's settings and its weights. `after_pooling` has "Normalize", or a Dense module's activation."""
    if source.head_kind == HEAD:
        return dict(source.head_settings), source.weights().head
    if source.head_kind:
        raise InputError(f"{source.name} has a {source.head_kind} head; name an embedder, or use `slimline rerank`")
    saved = read_json(path) if (path := source.fetched(_SETTINGS)) else {}
    settings = {
        "hidden_size": source.encoder_config.hidden_size,
        "pooling": ["mean"],
        "include_prompt": True,
        "after_pooling": [],
        "prompts": {name: text or "" for name, text in (saved.get("prompts") or {}).items()},
        "default_prompt_name": saved.get("default_prompt_name"),
        "similarity_fn_name": (saved.get("similarity_fn_name") or "cosine").removesuffix("_product"),
        "truncate_dim": saved.get("truncate_dim"),
    }
    if settings["similarity_fn_name"] not in SIMILARITIES:
        raise InputError(f"{path}: its similarity_fn_name is not supported; use one of {', '.join(SIMILARITIES)}")
    if not (path := source.fetched(_MODULES)):
        warn(f"{source.name} has no {_MODULES}, so as in sentence-transformers its vector is the mean of its tokens")
        return settings, {}
    try:
        return settings, _read_listed(source, path, settings)
    except InputError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its modules cannot be read ({error!r}); save the model again") from None


def _read_listed(source: Source, path: Path, settings: dict[str, Any]) -> Weights:
    """Fill in the `settings` from the modules that `path` lists."""
    modules = [(entry["type"], entry["path"]) for entry in json.loads(path.read_bytes())]
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize", "Dropout"} or modules[0][1]:
        raise InputError(
            f"{path}: its modules are {', '.join(kinds)}; use a model with a Transformer in its own folder, "
            "then Pooling, and then only Dense and Normalize"
        )
    pooling, weights = read_json(_file(source, modules[1][1], "config.json")), Weights()
    modes = pooling.get("pooling_mode") or [mode for mode, key in POOLING_KEYS.items() if pooling.get(key)] or "mean"
    settings |= {"pooling": [modes] if isinstance(modes, str) else modes}
    settings["include_prompt"] = pooling.get("include_prompt", True)
    if unknown := {*settings["pooling"]} - POOLING_KEYS.keys():
        raise InputError(f"{path}: the pooling mode {unknown.pop()} is not supported; use {', '.join(POOLING_KEYS)}")
    width = len(settings["pooling"]) * settings["hidden_size"]
    for kind, (_, folder) in zip(kinds[2:], modules[2:], strict=True):
        if kind == "Normalize":
            settings["after_pooling"].append(kind)
        elif kind == "Dense":
            activation, weight, bias = _dense(source, folder, width)
            name, width = f"dense_{len(settings['after_pooling'])}", len(bias)
            weights |= {f"{name}_weight": weight, f"{name}_bias": bias}
            settings["after_pooling"].append(activation)
    return weights


def _dense(source: Source, folder: str, width: int) -> tuple[str, np.ndarray, np.ndarray]:
    config = read_json(path := _file(source, folder, "config.json"))
    arrays = read_arrays(_file(source, folder, "model.safetensors", "pytorch_model.bin"))
    weight, activation = as_float32(arrays["linear.weight"].T), config.get("activation_function", "Tanh").split(".")[-1]
    names = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if activation not in ACTIVATIONS or len(weight) != width or names != {"sentence_embedding"}:
        raise InputError(
            f"{path}: this Dense module is not supported; use one that takes the {width} values of the "
            f"sentence_embedding, with one of {', '.join(ACTIVATIONS)}"
        )
    return activation, weight, as_float32(arrays.get("linear.bias", np.zeros(weight.shape[1])))


def _file(source: Source, folder: str, *names: str) -> Path:
    inside = not (Path(folder).is_absolute() or ".." in Path(folder).parts)
    if inside and (path := next(filter(None, (source.fetched(f"{folder}/{name}") for name in names)), None)):
        return path
    raise InputError(f"{source.name} has no {folder}/{names[0]}, which its {_MODULES} needs; copy or download it again")


def prompt_ids(prompts: Mapping[str, str], tokenizer: Tokenizer) -> list[tuple[list[int], int]]:
    """Return the ids that a text with each prompt starts with, and how many tokens that prompt takes by itself."""
    found = []
    for prompt in filter(None, prompts.values()):
        alone, followed = tokenizer.encode(prompt).ids, tokenizer.encode(f"{prompt}a").ids
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(alone[:-1], followed, strict=False))
        found.append(([id_ for id_, _ in shared], len(alone) - 1))
    return found


def served_files(settings: Mapping[str, Any], weights: Weights) -> dict[str, bytes]:
    """Return the files by which sentence-transformers makes the graph's own vector from its `last_hidden_state`."""
    modes, kinds = settings["pooling"], ["Transformer", "Pooling"]
    pooling = {key: mode in modes for mode, key in POOLING_KEYS.items()}
    if modes != [mode for mode in POOLING_KEYS if mode in modes]:  # an order that only the newer key can give
        pooling = {"pooling_mode": modes}
    sizes = {"word_embedding_dimension": settings["hidden_size"], "include_prompt": settings["include_prompt"]}
    files: dict[str, Any] = {"1_Pooling/config.json": sizes | pooling}
    for index, step in enumerate(settings["after_pooling"]):
        kinds.append(step if step == "Normalize" else "Dense")
        if step != "Normalize":
            weight, folder = weights[f"dense_{index}_weight"], f"{index + 2}_Dense"
            files[f"{folder}/config.json"] = dict(zip(("in_features", "out_features"), weight.shape, strict=True)) | {
                "bias": True,
                "activation_function": f"torch.nn.modules.{ACTIVATIONS[step]}.{step}",
            }
            arrays = {"linear.weight": weight.T.copy(), "linear.bias": weights[f"dense_{index}_bias"]}
            files[f"{folder}/model.safetensors"] = save(arrays, metadata={"format": "pt"})
    files[_MODULES] = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    files[_SETTINGS] = {
        k: settings[k] for k in ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
    }
    files["sentence_bert_config.json"] = {"max_seq_length": settings["max_seq_length"], "do_lower_case": False}
    return {
        name: held if isinstance(held, bytes) else json.dumps(held, indent=2).encode() for name, held in files.items()
    }
