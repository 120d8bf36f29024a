"""Tiny random checkpoints of the families with relative positions, as transformers saves them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tiny import _head, _random_weights, _stack, _write_tokenizer, vocabulary

from compression_core.models.loading import load_model
from compression_core.models.source import open_source

DEBERTA_V3 = {"model_type": "deberta-v2", "relative_attention": True, "position_biased_input": False}
DEBERTA_V3 |= {"pos_att_type": "p2c|c2p", "share_att_key": True, "norm_rel_ebd": "layer_norm", "position_buckets": 8}
MODERNBERT = {"model_type": "modernbert", "local_attention": 8, "pad_token_id": 1}
MODERNBERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
CONFIGS = {
    "mpnet": {"model_type": "mpnet", "max_position_embeddings": 514},
    "deberta-v3": DEBERTA_V3,
    "deberta-v2": DEBERTA_V3 | {"conv_kernel_size": 3, "conv_act": "gelu"},
    "modernbert": MODERNBERT,
    "modernbert-mean": MODERNBERT | {"classifier_pooling": "mean"},
}
_CLASSES = {"mpnet": "MPNet", "deberta-v2": "DebertaV2", "modernbert": "ModernBert"}
HIDDEN, HEADS, NEURONS = 32, 4, 64


def write_relative(folder, name, head="SequenceClassification", layers=3, labels=2, **settings):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tokens, family = vocabulary("roberta"), CONFIGS[name]["model_type"]
    config = {"vocab_size": len(tokens), "hidden_size": HIDDEN, "num_hidden_layers": layers, "pad_token_id": 1}
    config |= {"num_attention_heads": HEADS, "intermediate_size": NEURONS, "transformers_version": "4.57.6"}
    config |= {"architectures": [_CLASSES[family] + (f"For{head}" if head else "Model")], **CONFIGS[name], **settings}
    config["id2label"] = {index: f"LABEL_{index}" for index in range(labels)}
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, "roberta", tokens)
    prefix, bare, top = {"mpnet": _mpnet, "deberta-v2": _deberta, "modernbert": _modernbert}[family](
        config, head, labels
    )
    weights = _random_weights({f"{prefix}." * bool(head) + key: shape for key, shape in bare.items()} | top, 0)
    random = np.random.default_rng(1)
    for key in [key for key in weights if key.endswith("relative_attention_bias.weight")]:
        weights[key] = random.standard_normal((32, HEADS), np.float32)
    without_bias = (
        ("relative_attention_bias.",) if family != "modernbert" else ("model.", "head.", "layers.", "_norm.", ".norm.")
    )
    kept = {k: v for k, v in weights.items() if not (k.endswith(".bias") and any(part in k for part in without_bias))}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def relative_model(folder, *arguments, **settings):
    return load_model(open_source(str(write_relative(folder, *arguments, **settings))))


def _renamed(layers, names):
    shapes = _stack("bert", layers, HIDDEN, NEURONS)
    for old, new in names.items():
        shapes = {key.replace(old, new): shape for key, shape in shapes.items()}
    return shapes


def _mpnet(config, head, labels):
    names = {f"self.{part}": f"attn.{part[0]}" for part in ("query", "key", "value")}
    names |= {"attention.output.dense": "attention.attn.o", "attention.output.LayerNorm": "attention.LayerNorm"}
    bare = {"embeddings.word_embeddings": (config["vocab_size"], HIDDEN), "embeddings.LayerNorm": (HIDDEN,)}
    bare |= {"embeddings.position_embeddings": (514, HIDDEN), "encoder.relative_attention_bias": (32, HEADS)}
    return "mpnet", bare | _renamed(config["num_hidden_layers"], names), _head("roberta", head, labels, HIDDEN)


def _deberta(config, head, labels):
    bare = _renamed(config["num_hidden_layers"], {part: f"{part}_proj" for part in ("query", "key", "value")})
    bare |= {"embeddings.word_embeddings": (config["vocab_size"], HIDDEN), "embeddings.LayerNorm": (HIDDEN,)}
    bare |= {"encoder.rel_embeddings": (16, HIDDEN), "encoder.LayerNorm": (HIDDEN,)}
    if "conv_kernel_size" in config:
        bare |= {"encoder.conv.conv": (HIDDEN, HIDDEN, 3), "encoder.conv.LayerNorm": (HIDDEN,)}
    pooler = {"pooler.dense": (HIDDEN, HIDDEN)} if head == "SequenceClassification" else {}
    return "deberta", bare, pooler | _head("bert", head, labels, HIDDEN)


def _modernbert(config, head, labels):
    layer = {"attn_norm": (HIDDEN,), "attn.Wqkv": (3 * HIDDEN, HIDDEN), "attn.Wo": (HIDDEN, HIDDEN)}
    layer |= {"mlp_norm": (HIDDEN,), "mlp.Wi": (2 * NEURONS, HIDDEN), "mlp.Wo": (HIDDEN, NEURONS)}
    bare = {f"layers.{index}.{key}": layer[key] for index in range(config["num_hidden_layers"]) for key in layer}
    del bare["layers.0.attn_norm"]
    bare |= {"embeddings.tok_embeddings": (config["vocab_size"], HIDDEN), "embeddings.norm": (HIDDEN,)}
    top = {"head.dense": (HIDDEN, HIDDEN), "head.norm": (HIDDEN,), "classifier": (labels, HIDDEN)} if head else {}
    return "model", bare | {"final_norm": (HIDDEN,)}, top
