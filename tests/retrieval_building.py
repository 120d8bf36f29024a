"""A tiny data set in BEIR's layout, and tiny sentence-transformers models."""

import json
import random

import numpy as np
from safetensors.numpy import save_file
from tiny import WORDS, write_checkpoint


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_beir(folder, passages=150, **splits):
    """Each query is most of its relevant passage's words. `splits` has the number of queries in each."""
    chance, queries = random.Random(0), []
    corpus = [chance.choices(WORDS, k=chance.randint(5, 12)) for _ in range(passages)]
    write_lines(
        folder / "corpus.jsonl", [{"_id": f"d{n}", "title": "", "text": " ".join(w)} for n, w in enumerate(corpus)]
    )
    (folder / "qrels").mkdir()
    for split, count in (splits or {"train": 80, "dev": 40}).items():
        lines = ["query-id\tcorpus-id\tscore"]
        for number in range(len(queries), len(queries) + count):
            words = corpus[relevant := chance.randrange(passages)]
            queries.append({"_id": f"q{number}", "text": " ".join(chance.sample(words, len(words) - 2))})
            lines.append(f"q{number}\td{relevant}\t1")
        (folder / f"qrels/{split}.tsv").write_text("\n".join(lines) + "\n")
    write_lines(folder / "queries.jsonl", queries)
    return folder


def write_embedder(folder, pooling=("mean",), after=("Normalize",), *, include_prompt=True, length=64, **settings):
    """Add the modules to the encoder in `folder`, or to a new BERT. In `after`, an activation is a Dense module's."""
    if not (folder / "config.json").exists():
        write_checkpoint(folder, head=None)
    modules, width, random = (
        [("", "Transformer"), ("1_Pooling", "Pooling")],
        32 * len(pooling),
        np.random.default_rng(0),
    )
    files = {
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": pooling, "include_prompt": include_prompt}
    }
    for number, step in enumerate(after, 2):
        modules.append((f"{number}_{step}", step) if step == "Normalize" else (f"{number}_Dense", "Dense"))
        if step != "Normalize":
            (folder / f"{number}_Dense").mkdir()
            weights = {"linear.weight": random.normal(0, 0.2, (24, width)), "linear.bias": random.normal(0, 0.1, 24)}
            save_file({k: v.astype("f4") for k, v in weights.items()}, folder / f"{number}_Dense/model.safetensors")
            sizes, width = {"in_features": width, "out_features": 24, "bias": True}, 24
            files[f"{number}_Dense/config.json"] = sizes | {"activation_function": f"torch.nn.{step}"}
    files["modules.json"] = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(modules)
    ]
    files |= {"config_sentence_transformers.json": settings, "sentence_bert_config.json": {"max_seq_length": length}}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
