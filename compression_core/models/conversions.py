"""MPNet, DeBERTa and ModernBERT in the terms of our encoder: the fields of its config, and its weights.

The weights come renamed, in float32, with linear layers as [inputs, outputs].
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Config = Mapping[str, Any]
Arrays = dict[str, np.ndarray]

_MPNET_DISTANCE, _MPNET_EXACT = 128, 8  # transformers fixes both, whatever the config says


def mpnet_encoder(_: Config) -> dict[str, Any]:
    return {"relative_attention": "bias", "max_distance": _MPNET_DISTANCE}


def mpnet_weights(bare: Arrays, _: Arrays, config: Config) -> None:
    """Give each layer the shared bias, with a row for each distance in place of each bucket."""
    if (by_bucket := bare.pop("encoder.relative_attention_bias.weight", None)) is None:
        return
    distances, exact = np.arange(-_MPNET_DISTANCE, _MPNET_DISTANCE + 1), _MPNET_EXACT
    far = exact + (2 * np.log2(np.maximum(abs(distances), exact) / exact)).astype(int)
    buckets = 2 * exact * (distances > 0) + np.minimum(np.minimum(abs(distances), far), 2 * exact - 1)
    for layer in range(config["num_hidden_layers"]):
        bare[f"encoder.layers.{layer}.self_attn.positions.bias"] = by_bucket.T[buckets]


def deberta_encoder(config: Config) -> dict[str, Any]:
    fields = {"conv_kernel": config.get("conv_kernel_size", 0), "conv_activation": config.get("conv_act", "tanh")}
    if config.get("relative_attention") and _position_terms(config):
        distance = config.get("max_relative_positions", -1)
        fields |= {"relative_attention": "disentangled", "position_buckets": max(config.get("position_buckets", 0), 0)}
        fields["max_distance"] = distance if distance > 0 else config["max_position_embeddings"]
    return fields


def deberta_weights(bare: Arrays, _: Arrays, config: Config) -> None:
    """Project the position embeddings once for each layer, and fold the scores' further scale into the queries."""
    terms, head_size = _position_terms(config), config["hidden_size"] // config["num_attention_heads"]
    embeddings = bare.pop("encoder.rel_embeddings.weight", None)
    scale, shift = bare.pop("encoder.LayerNorm.weight", None), bare.pop("encoder.LayerNorm.bias", 0)
    if embeddings is not None and scale is not None:
        spread = np.sqrt(embeddings.var(axis=1, keepdims=True) + config["layer_norm_eps"])
        embeddings = (embeddings - embeddings.mean(axis=1, keepdims=True)) / spread * scale + shift
    for layer in range(config["num_hidden_layers"]):
        path = f"encoder.layers.{layer}.self_attn"
        for name in bare.keys() & {f"{path}.{q}_proj.{part}" for q in ("q", "pos_q") for part in ("weight", "bias")}:
            bare[name] = bare[name] / np.float32(math.sqrt(1 + len(terms)))
        for term, name in {"c2p": "keys", "p2c": "queries"}.items() if embeddings is not None and terms else ():
            own = [bare.pop(f"{path}.pos_{name[0]}_proj.{part}", None) for part in ("weight", "bias")]
            shared = [bare.get(f"{path}.{name[0]}_proj.{part}") for part in ("weight", "bias")]
            weight, bias = shared if config.get("share_att_key") or term not in terms else own
            if weight is not None and bias is not None:
                projected = (embeddings @ weight + bias) * (term in terms) / math.sqrt(head_size)
                bare[f"{path}.positions.{name}"] = projected.astype(np.float32)
    if not config["position_biased_input"]:  # the first checkpoints have one all the same
        bare.pop("embeddings.position_embeddings.weight", None)
    if (kernel := bare.get("encoder.conv.conv.weight")) is not None:
        bare["encoder.conv.conv.weight"] = kernel.T


def _position_terms(config: Config) -> set[str]:
    named = config.get("pos_att_type") or ()
    return {"c2p", "p2c"} & {*(map(str.strip, named.lower().split("|")) if isinstance(named, str) else named)}


def modernbert_encoder(config: Config) -> dict[str, Any]:
    """transformers 5 names each layer's type, and has the RoPE settings by type."""
    every, layers = config.get("global_attn_every_n_layers", 3), range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or ["sliding_attention" if n % every else "full_attention" for n in layers]
    thetas = {
        "full_attention": config.get("global_rope_theta", 160_000.0),
        "sliding_attention": config.get("local_rope_theta", 10_000.0),
    }
    thetas |= {kind: given["rope_theta"] for kind, given in config.get("rope_parameters", {}).items()}
    return {
        "pre_norm": True,
        "final_norm": True,
        "first_norm": False,
        "gated_ffn": True,
        "rope_thetas": tuple(float(thetas[kind]) for kind in kinds),
        "windows": tuple(config.get("local_attention", 128) // 2 * (kind == "sliding_attention") for kind in kinds),
    }


def modernbert_weights(bare: Arrays, head: Arrays, _: Config) -> None:
    """Split the fused projections, and give zeros to the layers that have no bias."""
    fused = {"self_attn.qkv": [f"self_attn.{part}_proj" for part in "qkv"], "mlp.Wi": ["linear1", "linear1_gate"]}
    for whole, parts in fused.items():
        for name in [name for name in bare if whole in name]:
            pieces = np.split(bare.pop(name), len(parts), axis=-1)
            bare |= {name.replace(whole, part): piece for part, piece in zip(parts, pieces, strict=True)}
    for arrays in bare, head:
        for name in [name for name in arrays if name.endswith(".weight") and "word_embeddings" not in name]:
            arrays.setdefault(name.removesuffix("weight") + "bias", np.zeros(arrays[name].shape[-1], np.float32))
