"""Tiny task data and files, made without any task folder."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tiny import WORDS

from compression_core import Feature, Options, Output, Split, Splits, Task
from compression_core.batches import Signature
from slimline.data.task_data import TaskData

ROOT = Path(__file__).resolve().parent.parent

OUTPUTS = {
    "SequenceClassification": (Output("logits", "class"),),
    "TokenClassification": (Output("logits", "token"),),
    "QuestionAnswering": (Output("start_logits", "position"), Output("end_logits", "position")),
}


def every_head(quick):
    """Return every head as a test's parameters. All but `quick` are in the slow tier."""
    return [pytest.param(head, marks=() if head == quick else pytest.mark.slow) for head in OUTPUTS]


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(2, 14))) for _ in range(count)]


def write_sentiment(path, count, seed=0):
    """Write rows whose label is told by one word, which a tiny model learns in seconds."""
    chance, neutral = random.Random(seed), ["the", "film", "story", "was", "it", "is", "very", "and", "plot"]
    lines = ["sentence\tlabel"]
    for index in range(count):
        label, cues = [("positive", ["good", "great"]), ("negative", ["bad", "dull"])][index % 2]
        words = chance.choices(neutral, k=chance.randint(1, 7))
        words.insert(chance.randint(0, len(words)), chance.choice(cues))
        lines.append(f"{' '.join(words)}\t{label}")
    path.write_text("\n".join(lines) + "\n")
    return path


def make_data(model, rows=48, labelled=True, **options):
    """Return task data of random sentences with arbitrary labels."""
    outputs = OUTPUTS[model.head.kind]

    def encode(texts):
        features = []
        for index, text in enumerate(texts):
            ids = model.source.tokenizer.encode(text).ids
            targets = {o.name: [i % 2 for i in ids] if o.kind.per_token else len(text) % 2 for o in outputs}
            features.append(Feature(index, {"input_ids": ids}, targets if labelled else {}))
        return features

    splits = Splits(Split("train", sentences(rows), labelled), Split("dev", sentences(16, seed=1), labelled))
    task = Task(splits, model.head, outputs, SimpleNamespace(encode=encode), ("score",), {"task": "tiny"}, dict)
    signature = Signature(model.source.input_names, outputs, model.source.pad_token_id)
    return TaskData(task, Options(output_dir="unused", **options), signature)


def dev_features(data):
    return data.task.evaluator.encode(data.task.splits.dev.take())


def dev_batch(data, rows=slice(0, 6)):
    return data.signature.collate(dev_features(data)[rows])


def logits_of(data, runner, size=5):
    """Return every logit of the dev rows at real positions, as one vector."""
    return np.concatenate(
        [part.ravel() for row in data.signature.run(runner, dev_features(data), size) for part in row]
    )


def constant_scorer(*_):
    """Stand in for a `Scorer` where the choice of a training step does not matter."""
    return SimpleNamespace(score=0.0)


def assert_equal(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
