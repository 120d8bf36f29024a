"""Tiny random checkpoints in Hugging Face's format, written without Paddle or PyTorch."""

import json
import pickle
import string
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

_TEXT = """the a an this that it is was are not no very too and but or of in on to at with for from
good great fine fun lovely bad awful dull boring poor film movie story plot acting music book food
i we you he she they love like hate saw went lives works who what where when anna tom paris london"""
WORDS = tuple(_TEXT.split())

CLASSES = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "ernie": "Ernie",
    "electra": "Electra",
}
POSITIONS = 512


def vocabulary(family="bert", words=WORDS):
    """Return the tokens, by id."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    if "roberta" in family:
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    characters = string.ascii_lowercase + string.digits
    pieces = [f"##{character}" for character in characters]
    return list(dict.fromkeys([*special, *words, *characters, *pieces, *string.punctuation]))


def write_checkpoint(
    folder,
    family="bert",
    head="SequenceClassification",
    labels=("negative", "positive"),
    *,
    layers=2,
    hidden=32,
    heads=4,
    neurons=64,
    seed=0,
    problem_type=None,
    words=WORDS,
):
    """Write a model into `folder` and return that. With `head=None`, it is a bare one."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokens = vocabulary(family, words)
    config = _config(family, len(tokens), layers, hidden, heads, neurons)
    config["architectures"] = [CLASSES[family] + (f"For{head}" if head else "Model")]
    if head in ("SequenceClassification", "TokenClassification"):
        config["id2label"] = dict(enumerate(labels))
    if problem_type:
        config["problem_type"] = problem_type
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    _write_tokenizer(folder, family, tokens)

    prefix = family.removeprefix("xlm-") + "." if head else ""
    bare = _embeddings(family, config, hidden) | _stack(family, layers, hidden, neurons)
    if family in ("bert", "ernie") and head in ("SequenceClassification", None):
        bare["pooler.dense"] = (hidden, hidden)
    shapes = {prefix + name: shape for name, shape in bare.items()} | _head(family, head, len(labels), hidden)
    save_file(_random_weights(shapes, seed), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_adapter(folder, base, modules=("attention.self.query", "attention.self.value"), **settings):
    """Write a LoRA adapter for a BERT of the default sizes, with a head of three outputs, as PEFT saves one."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    random, shapes = np.random.default_rng(1), {"classifier.weight": (3, 32), "classifier.bias": (3,)}
    for module in modules:
        if "embeddings" in module:
            path, rows = f"bert.embeddings.{module}", len(vocabulary())
            shapes |= {f"{path}.lora_embedding_A": (4, rows), f"{path}.lora_embedding_B": (32, 4)}
        else:
            path = f"bert.encoder.layer.0.{module}"
            shapes |= {f"{path}.lora_A.weight": (4, 32), f"{path}.lora_B.weight": (32, 4)}
        shapes |= {f"{path}.lora_magnitude_vector": (32,)} if settings.get("use_dora") else {}
        shapes |= {f"{path}.lora_B.bias": (32,)} if settings.get("lora_bias") else {}
    weights = {f"base_model.model.{name}": random.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "SEQ_CLS", "base_model_name_or_path": str(base), "r": 4}
    config |= {"lora_alpha": 8, "target_modules": [f"layer.0.{m}" if "embeddings" not in m else m for m in modules]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings), encoding="utf-8")
    return folder


def pickle_weights(folder, file):
    """Replace a checkpoint's safetensors by Paddle's file, or by the archive that `torch.save` writes."""
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if file.endswith(".pdparams"):
        turned = {name: array if "embeddings." in name else array.T for name, array in weights.items()}
        (folder / file).write_bytes(pickle.dumps(turned, protocol=4))
        return folder

    def pickled(value):
        return pickle.dumps(value, protocol=2)[2:-1]  # less its start and its stop

    state = b"\x80\x02}"
    with zipfile.ZipFile(folder / file, "w") as archive:
        for name, array in weights.items():
            archive.writestr(f"archive/data/{name}", array.tobytes())
            storage = b"(" + pickled("storage") + b"ctorch\nFloatStorage\n" + pickled(name) + b"tQ"
            layout = pickled(0) + pickled(array.shape) + pickled(tuple(step // 4 for step in array.strides))
            state += pickled(name) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tRs"
        archive.writestr("archive/data.pkl", state + b".")
    return folder


def tiny_model(tmp_path, *arguments, **keywords):
    """Return a loaded model. It takes the arguments of `write_checkpoint`, and may be called repeatedly."""
    from compression_core.models.loading import load_model
    from compression_core.models.source import open_source

    Path(tmp_path).mkdir(parents=True, exist_ok=True)
    folder = write_checkpoint(tempfile.mkdtemp(prefix="tiny_", dir=tmp_path), *arguments, **keywords)
    source = open_source(str(folder))
    return load_model(source, head_of(source))


def undecided(folder, texts):
    """Shift a random BERT classifier's bias so that it gives each label to some of the texts. Return its folder."""
    from compression_core.models.loading import load_model
    from compression_core.models.source import open_source

    model, weights = load_model(open_source(str(folder))), load_file(folder / "model.safetensors")
    weights["classifier.bias"] = weights["classifier.bias"] - model(encode(model.source, texts))[0].mean(axis=0)
    save_file(weights, folder / "model.safetensors")
    return folder


def published(name, *, weights=False):
    """Return the source of a model on the hub, or skip the test if that cannot be had."""
    import pytest

    from compression_core.errors import InputError
    from compression_core.models.source import open_source

    try:
        source = open_source(name)
        if weights:
            source.weight_files()
    except InputError as error:
        if "Hugging Face hub" not in str(error) and "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    return source


def head_of(source):
    """Return the source's own head, or a new sequence classifier for a bare one."""
    from compression_core.task import Head

    if source.head_kind is None:
        return Head("SequenceClassification", ("negative", "positive"), reads="first")
    reads = "first" if source.head_kind == "SequenceClassification" else "all"
    return Head(source.head_kind, source.labels, source.problem_type, reads)


def encode(source, texts):
    """Return the padded inputs for some texts or pairs."""
    encodings = source.tokenizer.encode_batch(list(texts))
    length = max(map(len, encodings))
    for encoding in encodings:
        encoding.pad(length, pad_id=source.pad_token_id)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(encoding, fields[name]) for encoding in encodings], np.int64)
        for name in source.input_names
    }


def _config(family, tokens, layers, hidden, heads, neurons):
    config = {"model_type": family, "vocab_size": tokens, "max_position_embeddings": POSITIONS}
    if family == "distilbert":
        return config | {"n_layers": layers, "dim": hidden, "n_heads": heads, "hidden_dim": neurons}
    config |= {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    config |= {"intermediate_size": neurons, "type_vocab_size": 2}
    if "roberta" in family:
        config |= {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
        config["max_position_embeddings"] += 2
    extras = {"ernie": {"use_task_id": True, "task_type_vocab_size": 3}}
    extras["electra"] = {"embedding_size": hidden // 2}
    return config | extras.get(family, {})


def _write_tokenizer(folder, family, tokens):
    if "roberta" not in family:
        (folder / "vocab.txt").write_text("\n".join(tokens) + "\n", encoding="utf-8")
        return
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), trim_offsets=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def _embeddings(family, config, hidden):
    size = config.get("embedding_size", hidden)
    rows = {
        "word": config["vocab_size"],
        "position": config["max_position_embeddings"],
        "token_type": config.get("type_vocab_size"),
        "task_type": config.get("task_type_vocab_size"),
    }
    shapes = {f"embeddings.{name}_embeddings": (count, size) for name, count in rows.items() if count}
    shapes["embeddings.LayerNorm"] = (size,)
    return shapes | ({"embeddings_project": (hidden, size)} if family == "electra" else {})


def _stack(family, layers, hidden, neurons):
    stack, names = "encoder", [f"attention.self.{name}" for name in ("query", "key", "value")]
    names += ["attention.output.dense", "attention.output.LayerNorm"]
    names += ["intermediate.dense", "output.dense", "output.LayerNorm"]
    if family == "distilbert":
        stack, names = "transformer", [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
        names += ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"]
    shapes = [*[(hidden, hidden)] * 4, (hidden,), (neurons, hidden), (hidden, neurons), (hidden,)]
    layer = dict(zip(names, shapes, strict=True))
    return {f"{stack}.layer.{index}.{name}": layer[name] for index in range(layers) for name in layer}


def _head(family, head, labels, hidden):
    if head is None:
        return {}
    if head == "QuestionAnswering":
        return {"qa_outputs": (2, hidden)}
    if head == "TokenClassification" or family in ("bert", "ernie"):
        return {"classifier": (labels, hidden)}
    if family == "distilbert":
        return {"pre_classifier": (hidden, hidden), "classifier": (labels, hidden)}
    return {"classifier.dense": (hidden, hidden), "classifier.out_proj": (labels, hidden)}


def _random_weights(shapes, seed):
    """Return weights that keep the variance from layer to layer, so that the input reaches the logits."""
    random, weights = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape)
        if name.endswith("_embeddings"):
            weights[f"{name}.weight"] = values * (1.0 if "word" in name else 0.3)
            continue
        weights[f"{name}.weight"] = 1 + 0.1 * values if len(shape) == 1 else values / np.sqrt(shape[1])
        weights[f"{name}.bias"] = 0.05 * random.standard_normal(shape[0])
    return {name: values.astype(np.float32) for name, values in weights.items()}
