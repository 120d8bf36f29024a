"""A task outside the package brings an output kind of its own: a vector, compared by its direction."""

import json
import shutil
import textwrap

import numpy as np
import pytest
from jobs import sentences
from runs import predict
from tiny import write_checkpoint

import slimline
from compression_core import InputError, Output

FILES = {
    "data.py": """
        def row_from_text(parts, settings):
            return {"text": parts[0]}
    """,
    "evaluator.py": """
        import numpy as np
        from compression_core import Feature

        class Evaluator:
            def __init__(self, settings, tokenizer):
                self.tokenizer = tokenizer

            def encode(self, rows):
                return [
                    Feature(index, {"input_ids": self.tokenizer.encode(row["text"]).ids}, {"vector": row["vector"]} if "vector" in row else {})
                    for index, row in enumerate(rows)
                ]

            def decode(self, rows, features, logits):
                return [{"vector": (vector / np.linalg.norm(vector)).tolist()} for (vector,) in logits]

            def references(self, rows):
                return [{"vector": row["vector"]} for row in rows]

            def tally(self, answers, references):
                return np.array([[np.dot(a["vector"], b["vector"])] for a, b in zip(answers, references)])

            def scores(self, tallies):
                return {"cosine": 100 * tallies.mean()}
    """,  # noqa: E501
    "compress_vectors.py": """
        import numpy as np
        import paddle
        from compression_core import Head, Output, Split, Splits, Task
        from compression_core.outputs import OutputKind
        from .evaluator import Evaluator

        class Direction(OutputKind):
            name = "direction"

            def loss(self, logits, targets, mask):
                return (1 - paddle.nn.functional.cosine_similarity(logits, paddle.to_tensor(targets, "float32"))).sum()

            def distillation_loss(self, student, teacher, mask, temperature):
                return (1 - paddle.nn.functional.cosine_similarity(student, teacher)).mean()

            def divergence(self, found, expected):
                units = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in map(np.stack, (found, expected))]
                return float(((units[0] - units[1]) ** 2).sum(axis=1).mean())

        class Projected(paddle.nn.Layer):
            def __init__(self, backbone):
                super().__init__()
                self.backbone, self.projection = backbone, paddle.nn.Linear(backbone.config.hidden_size, 3)

            def forward(self, input_ids, attention_mask, token_type_ids=None):
                states, _ = self.backbone(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
                return self.projection(states[:, 0])

        def build_task(options, source):
            def split(path):
                texts = open(path).read().splitlines()
                return Split(path, [{"text": t, "vector": [0.6, -0.8, 0] if "good" in t else [0, 0.6, -0.8]} for t in texts])

            settings = {"task": "vectors", "max_seq_length": options.max_seq_length}
            return Task(
                Splits(split(options.train_file), split(options.dev_file)),
                Head("Projected", reads="first", build=Projected),
                (Output("vector", Direction()),),
                Evaluator(settings, source.tokenizer),
                ("cosine",),
                settings,
                lambda split: {},
            )
    """,  # noqa: E501
}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    (folder / "vectors").mkdir()
    for name, text in FILES.items():
        (folder / "vectors" / name).write_text(textwrap.dedent(text))
    for name, count in ("train", 300), ("dev", 100):
        texts = [f"{text} good" if index % 2 else text for index, text in enumerate(sentences(count, seed=count))]
        (folder / f"{name}.txt").write_text("\n".join(texts))
    files = {f"{name}_file": folder / f"{name}.txt" for name in ("train", "dev")}
    options = {"model_name_or_path": write_checkpoint(folder / "model", head=None), "max_metric_drop": 10, **files}
    return folder / "vectors", options | {"max_steps": 120, "learning_rate": 3e-3, "save_steps": 1000, "threads": 1}


def test_it_is_trained_pruned_distilled_quantised_and_served(given, tmp_path, capsys):
    task, options = given
    grid = {"algo_list": "mse", "batch_size_list": 8}
    report = slimline.compress(task, **options, **grid, strategy="prune+dynabert+ptq", output_dir=tmp_path)

    assert report["original"]["score"] > 90  # any one direction for all the rows scores about 50
    assert (
        report["candidates"][-1]["score"] > 80 and report["candidates"][-1]["flops"] < report["original"]["flops"] / 2
    )
    assert json.loads((tmp_path / "best/config.json").read_text())["outputs"] == {"vector": "direction"}
    (answer,) = predict(capsys, tmp_path / "best", "--task_folder", task, "--text", "the film was good")
    assert np.dot(answer["vector"], [0.6, -0.8, 0]) > 0.8


@pytest.mark.slow
def test_the_search_goes_by_its_divergence(given, tmp_path):
    task, options = given
    report = slimline.compress(task, **options, time_budget="25s", output_dir=tmp_path)
    quantized, *pruned = report["candidates"]
    assert pruned and 0 < quantized["divergence"] < max(model["divergence"] for model in pruned)
    assert "cascade" not in report and report["best"]["probabilities"] is None


def test_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="unknown kind 'vector'"):
        Output("embedding", "vector")


def test_a_head_that_ignores_an_input_is_told_so(given, tmp_path):
    task, options = given
    script = shutil.copytree(task, tmp_path / "task") / "compress_vectors.py"
    script.write_text(script.read_text().replace(", token_type_ids=token_type_ids", ""))
    with pytest.raises(InputError, match="ignores one of its inputs"):
        slimline.compress(script, **options, output_dir=tmp_path / "out")
