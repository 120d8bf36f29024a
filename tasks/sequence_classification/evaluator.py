"""Texts to features, logits to answers, and answers to scores, for every kind of sequence classifier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from compression_core.data.labels import are_placeholders, parse_number
from compression_core.data.store import column_values
from compression_core.errors import InputError
from compression_core.task import IGNORED, Answer, Feature, Row, Split

KINDS: dict[str, Literal["class", "multi_label", "regression"]] = {
    "single_label_classification": "class",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}
METRICS = {
    "class": ("accuracy", "macro_f1", "mcc"),
    "multi_label": ("micro_f1", "macro_f1"),
    "regression": ("spearman", "pearson"),
}


class Evaluator:
    """Made from the settings in `best/config.json` and the model's tokenizer."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.kind = KINDS[settings["problem_type"]]
        self.labels = class_names(settings)
        self.sigmoid = len(self.labels) > len(settings["id2label"])  # two classes from one output
        self.output_kind = "multi_label" if self.sigmoid else self.kind
        self._squashes = settings.get("function_to_apply") == "sigmoid"
        is_binary = self.kind == "class" and len(self.labels) == 2
        self.metrics: tuple[str, ...] = METRICS[self.kind] + (("f1",) if is_binary else ())
        self._ids = {label: number for number, label in enumerate(self.labels)}
        self._threshold = settings.get("multi_label_threshold", 0.5)
        self._fields = ("text", "text_pair") if settings.get("pair") else ("text",)
        length = settings["max_seq_length"]
        least = tokenizer.num_special_tokens_to_add(len(self._fields) == 2) + len(self._fields)
        if length < least:
            raise InputError(f"--max_seq_length {length} leaves no room for the text; give at least {least}")
        self._whole, self._length = tokenizer, length
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()
        self._side = settings.get("truncation_side", "right")
        self._tokenizer.enable_truncation(length, strategy="longest_first", direction=self._side)

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        """Return one feature a row, with its longer text truncated."""
        features = []
        for start in range(0, len(rows), 1000):  # encodings are far larger than the ids that are kept
            chunk = [rows[index] for index in range(start, min(start + 1000, len(rows)))]
            encodings = self._tokenizer.encode_batch([*map(self._input, chunk)])
            for index, (row, encoding) in enumerate(zip(chunk, encodings, strict=True), start):
                inputs = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}
                targets = {"logits": self._target(row["label"])} if "label" in row else {}
                features.append(Feature(index, inputs, targets))
        return features

    def count_truncated(self, rows: Sequence[Row]) -> int:
        """Return how many of the rows `encode` cuts short."""
        return sum(len(encoding) > self._length for encoding in self._whole.encode_batch([*map(self._input, rows)]))

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        """Return each row's label and its probability, its labels and theirs, or its value.

        With one output, `score` is its sigmoid whichever label is given, as in the pipeline of `transformers`.
        """
        if not len(logits):
            return []
        values = np.array([outputs[0] for outputs in logits], dtype=np.float64).reshape(len(logits), -1)
        sigmoids = 0.5 + 0.5 * np.tanh(values / 2)
        if self.kind == "regression":
            return [
                {"value": round(value, 6)} | ({"score": round(score, 6)} if self._squashes else {})
                for value, score in zip(values[:, 0].tolist(), sigmoids[:, 0].tolist(), strict=True)
            ]
        if self.kind == "multi_label":
            return [self._labels_answer(row) for row in sigmoids]
        if self.sigmoid:
            scores = sigmoids[:, 0].tolist()
            return [{"label": self.labels[score > self._threshold], "score": round(score, 6)} for score in scores]
        top = 1 / np.exp(values - values.max(axis=1, keepdims=True)).sum(axis=1)
        return [
            {"label": self.labels[best], "score": round(score, 6)}
            for best, score in zip(values.argmax(axis=1), top.tolist(), strict=True)
        ]

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        """Return the gold answers."""
        return [self._answer(row["label"]) for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        """Return each example's answer beside its reference: [rows, 2], or [rows, 3 * labels] of flags."""
        pairs = list(zip(answers, references, strict=True))
        if self.kind == "multi_label":
            flags = np.zeros((len(pairs), 3, len(self.labels)), dtype=bool)  # given, true, and both
            for row, pair in enumerate(pairs):
                for side, answer in enumerate(pair):
                    flags[row, side, [self._ids[label] for label in answer["labels"]]] = True
            flags[:, 2] = flags[:, 0] & flags[:, 1]
            return flags.reshape(len(pairs), 3 * len(self.labels))
        if self.kind == "regression":
            return np.array([[answer["value"] for answer in pair] for pair in pairs], float).reshape(-1, 2)
        return np.array([[self._ids[answer["label"]] for answer in pair] for pair in pairs], int).reshape(-1, 2)

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """Return every metric, times 100."""
        if self.kind == "regression":
            given, true = tallies.T
            shares = {
                "spearman": _correlation(_ranks(given), _ranks(true)),
                "pearson": _correlation(given, true),
            }
        else:
            shares = _count_scores(*self._counts(tallies))
        return {metric: 100 * float(shares[metric]) for metric in self.metrics}

    def class_scores(self, tallies: np.ndarray) -> dict[str, float]:
        """Return the F1 of each label that is some row's reference."""
        if self.kind == "regression":
            return {}
        counts = zip(self.labels, *self._counts(tallies).tolist(), strict=True)
        return {label: 200 * both / (given + true) for label, given, true, both in counts if true}

    def _counts(self, tallies: np.ndarray) -> np.ndarray:
        """Return how often each label was given, was true, and was both: [3, labels]."""
        if self.kind == "multi_label":
            return tallies.sum(axis=0).reshape(3, -1)
        given, true = tallies.astype(np.intp, copy=False).T
        return np.array([np.bincount(ids, minlength=len(self.labels)) for ids in (given, true, true[given == true])])

    def label_counts(self, split: Split) -> dict[str, int]:
        """Return how many rows have each of the model's labels; nothing for regression or plain text."""
        if self.kind == "regression" or not split.labelled or not len(split):
            return {}
        counts: Counter[int] = Counter()
        for label in column_values(split.rows, "label"):
            counts.update((label or ()) if self.kind == "multi_label" else (label,))
        return {name: counts[number] for number, name in enumerate(self.labels)}

    def chance(self, split: Split) -> dict[str, float]:
        """Return the scores of always answering with the commonest label, or with one number."""
        counts = np.array(list(self.label_counts(split).values()))
        if not counts.size:
            return dict.fromkeys(self.metrics, 0.0)
        commonest = np.arange(len(counts)) == counts.argmax()
        shares = _count_scores(commonest * len(split), counts, commonest * counts)
        return {metric: 100 * float(shares[metric]) for metric in self.metrics}

    def _input(self, row: Row) -> str | tuple[str, ...]:
        """Return a row's text or pair. A book is cut well past the tokens that are kept, to spare time and memory."""
        texts, most = [row[name] for name in self._fields], 100 * self._length
        if max(map(len, texts)) > most and self._side == "right":
            if len(texts) == 1 and len(self._whole.encode(texts[0][:most])) > 2 * self._length + 100:
                return texts[0][:most]
            encodings = self._whole.encode_batch(texts, add_special_tokens=False)
            for place, encoding in enumerate(encodings):
                # The longer text of a pair stays the longer, because it gets the odd token.
                kept = 100 + self._length * (3 if len(encoding) > min(map(len, encodings)) else 2)
                if len(encoding) > kept:
                    texts[place] = texts[place][: encoding.token_to_chars(kept)[0]]
        return tuple(texts) if texts[1:] else texts[0]

    def _target(self, label: Any) -> Any:
        if self.sigmoid:
            return np.array([IGNORED if label is None else label], dtype=np.float32)
        if label is None:
            masks = {"multi_label": np.full(len(self.labels), IGNORED, np.float32), "regression": np.float32("nan")}
            return masks.get(self.kind, IGNORED)
        if self.kind == "multi_label":
            flags = np.zeros(len(self.labels), dtype=np.float32)
            flags[label] = 1
            return flags
        return np.float32(label) if self.kind == "regression" else int(label)

    def _answer(self, label: Any) -> Answer:
        if self.kind == "multi_label":
            return {"labels": [self.labels[number] for number in label]}
        return {"value": float(label)} if self.kind == "regression" else {"label": self.labels[label]}

    def _labels_answer(self, probabilities: np.ndarray) -> Answer:
        given = sorted(np.flatnonzero(probabilities > self._threshold), key=lambda id_: -probabilities[id_])
        return self._answer(given) | {"scores": [round(float(probabilities[id_]), 6) for id_ in given]}


def label_names(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the labels in the order of their ids."""
    names = settings["id2label"]
    return tuple(names[str(number)] for number in range(len(names)))


def class_names(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the labels that the data and the answers have. A classifier with one output has two."""
    labels = label_names(settings)
    return sigmoid_classes(labels[0]) if len(labels) == 1 and KINDS[settings["problem_type"]] == "class" else labels


def sigmoid_classes(label: str) -> tuple[str, str]:
    """Return what to call the classes 0 and 1 of a model whose one output has this label."""
    return ("0", "1") if are_placeholders([label]) or parse_number(label) is not None else (f"not {label}", label)


def _count_scores(given: np.ndarray, true: np.ndarray, both: np.ndarray) -> dict[str, float]:
    """Return the metrics that follow from how often each label was given, was true, and was both."""
    given, true, both = given.astype(float), true.astype(float), both.astype(float)
    seen = given + true > 0  # a label that neither side has says nothing, so macro F1 leaves it out
    f1 = 2 * both / np.maximum(given + true, 1)
    rows = true.sum()
    spread = (rows**2 - given @ given) * (rows**2 - true @ true)
    return {
        "accuracy": both.sum() / max(rows, 1),
        "micro_f1": 2 * both.sum() / max(given.sum() + rows, 1),
        "macro_f1": f1[seen].mean() if seen.any() else 0.0,
        "f1": f1[-1],
        "mcc": (both.sum() * rows - given @ true) / np.sqrt(spread) if spread > 0 else 0.0,
    }


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks, of which equal values share the mean."""
    if not np.isfinite(values).all():
        return values
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r, or 0 where a side is constant or not finite."""
    if not all(side.size and np.isfinite(side).all() and np.ptp(side) > 0 for side in (first, second)):
        return 0.0
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / np.sqrt((first @ first) * (second @ second)))
