"""Texts to features, logits to answers, and answers to scores, for every kind of sequence classifier."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from tokenizers import Tokenizer

from compression_core.data.label_metrics import LABEL_METRICS, label_metric
from compression_core.data.labels import are_placeholders, parse_number
from compression_core.data.store import column_values
from compression_core.errors import InputError
from compression_core.task import IGNORED, Answer, Feature, Row, Split

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
METRICS = {
    SINGLE_LABEL: ("accuracy", "macro_f1", "mcc"),
    MULTI_LABEL: ("micro_f1", "macro_f1"),
    REGRESSION: ("spearman", "pearson"),
}
RANKING_METRICS = "roc_auc", "average_precision"  # of label 1, for two classes


class Evaluator:
    """Made from the settings in `best/config.json` and the model's tokenizer."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.problem_type, self.labels = settings["problem_type"] or REGRESSION, class_names(settings)
        self.is_sigmoid = len(self.labels) > len(settings["id2label"])  # two classes from one output
        is_binary = self.problem_type == SINGLE_LABEL and len(self.labels) == 2
        self._counted = METRICS[self.problem_type] + (("f1",) if is_binary else ())
        chosen, has_labels = settings.get("metric"), self.problem_type != REGRESSION
        self._ranking = chosen if is_binary and chosen in RANKING_METRICS else None
        self._of_label = label_metric(chosen, self.labels) if has_labels else None
        others = [self._of_label.name] if self._of_label else LABEL_METRICS if has_labels else ()
        self.metrics: tuple[str, ...] = (*self._counted, *RANKING_METRICS * is_binary, *others)
        self._settings, self._ids = settings, {label: number for number, label in enumerate(self.labels)}
        self._fields = ("text", "text_pair") if settings.get("pair") else ("text",)
        self._length, self._side = settings["max_seq_length"], settings.get("truncation_side", "right")
        least = tokenizer.num_special_tokens_to_add(len(self._fields) == 2) + len(self._fields)
        if self._length < least:
            raise InputError(f"--max_seq_length {self._length} leaves no room for the text; give at least {least}")
        self._tokenizer, self._truncating = tokenizer, tokenizer.from_str(tokenizer.to_str())
        self._truncating.no_padding()
        self._truncating.enable_truncation(self._length, strategy="longest_first", direction=self._side)

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        """Return one feature a row, with its longer text truncated."""
        features: list[Feature] = []
        for start in range(0, len(rows), 1000):  # encodings are far larger than the ids that are kept
            chunk = [rows[index] for index in range(start, min(start + 1000, len(rows)))]
            for row, encoding in zip(chunk, self._truncating.encode_batch([*map(self._input, chunk)]), strict=True):
                inputs = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}
                targets = {"logits": self._target(row["label"])} if "label" in row else {}
                features.append(Feature(len(features), inputs, targets))
        return features

    def count_truncated(self, rows: Sequence[Row]) -> int:
        """Return how many of the rows `encode` cuts short."""
        return sum(len(encoding) > self._length for encoding in self._tokenizer.encode_batch([*map(self._input, rows)]))

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        """Return each row's label and its probability, its labels and theirs, or its value."""
        if not len(logits):
            return []
        values = np.array([outputs[0] for outputs in logits], dtype=np.float64).reshape(len(logits), -1)
        if self.problem_type == SINGLE_LABEL and not self.is_sigmoid:
            top = (1 / np.exp(values - values.max(axis=1, keepdims=True)).sum(axis=1)).round(6).tolist()
            return [self._answer(best) | {"score": score} for best, score in zip(values.argmax(1), top, strict=True)]
        sigmoids = 0.5 + 0.5 * np.tanh(values / 2)  # which cannot overflow
        return list(map(self._sigmoid_answer, values[:, 0].tolist(), sigmoids.tolist()))

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        """Return the gold answers."""
        return [self._answer(row["label"]) for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        """Return each answer beside its reference: [rows, 2] of ids or values, or [rows, 3 * labels] of flags.

        For a ranking metric, a third column has the probability of label 1.
        """
        pairs = list(zip(answers, references, strict=True))
        if self.problem_type == REGRESSION:
            return np.array([[answer["value"] for answer in pair] for pair in pairs], float).reshape(-1, 2)
        if self.problem_type == SINGLE_LABEL:
            ids = np.array([[self._ids[answer["label"]] for answer in pair] for pair in pairs], int).reshape(-1, 2)
            if not self._ranking:
                return ids
            scores = np.array([answer["score"] for answer in answers])
            return np.column_stack([ids, np.where(self.is_sigmoid | (ids[:, 0] == 1), scores, 1 - scores)])
        flags = np.zeros((len(pairs), 3, len(self.labels)), dtype=bool)  # predicted, true, and both
        for row, pair in enumerate(pairs):
            for side, answer in enumerate(pair):
                flags[row, side, [self._ids[label] for label in answer["labels"]]] = True
        flags[:, 2] = flags[:, 0] & flags[:, 1]
        return flags.reshape(len(pairs), 3 * len(self.labels))

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        """Return every metric, times 100. A correlation is 0 where a side is constant or not finite."""
        if self.problem_type != REGRESSION:
            scores = self._count_scores(*(counts := self._counts(tallies)))
            scores |= {self._of_label.name: self._of_label.score(*counts)} if self._of_label else {}
            return scores | (_ranking_scores(tallies[:, 2], tallies[:, 1] == 1) if self._ranking else {})
        if not (len(tallies) and np.isfinite(tallies).all() and np.ptp(tallies, axis=0).all()):
            return dict.fromkeys(self._counted, 0.0)
        sides = {"spearman": scipy.stats.rankdata(tallies, axis=0), "pearson": tallies}
        return {metric: 100 * float(np.corrcoef(values.T)[0, 1]) for metric, values in sides.items()}

    def support(self, tallies: np.ndarray) -> int:
        """Return how many rows the chosen metric rests on."""
        if self._ranking:
            return 2 * int(self._counts(tallies)[1].min())
        return self._of_label.support(*self._counts(tallies)) if self._of_label else len(tallies)

    def class_scores(self, tallies: np.ndarray) -> dict[str, float]:
        """Return the F1 of each label that is some row's reference."""
        if self.problem_type == REGRESSION:
            return {}
        counts = zip(self.labels, *self._counts(tallies).tolist(), strict=True)
        return {label: 200 * both / (predicted + true) for label, predicted, true, both in counts if true}

    def label_counts(self, split: Split) -> dict[str, int]:
        """Return how many rows have each of the model's labels; nothing for regression or plain text."""
        if self.problem_type == REGRESSION or not split.labelled or not len(split):
            return {}
        labels = column_values(split.rows, "label")
        counts = Counter(number for label in labels for number in (label if isinstance(label, list) else [label]))
        return {name: counts[number] for number, name in enumerate(self.labels)}

    def chance(self, split: Split) -> dict[str, float]:
        """Return the scores of always answering with the commonest label, or with one number."""
        counts = np.array(list(self.label_counts(split).values()))
        if not counts.size:
            return dict.fromkeys(self._counted, 0.0)
        commonest = np.arange(len(counts)) == counts.argmax()
        scores = self._count_scores(commonest * len(split), counts, commonest * counts)
        return scores | ({"roc_auc": 50.0, "average_precision": 100 * counts[1] / len(split)} if self._ranking else {})

    def _input(self, row: Row) -> str | tuple[str, ...]:
        """Return a row's text or pair. A book is cut well past the tokens that are kept, to spare time and memory."""
        texts, most = [row[name] for name in self._fields], 100 * self._length
        if max(map(len, texts)) > most and self._side == "right":
            if len(texts) == 1 and len(self._tokenizer.encode(texts[0][:most])) > 2 * self._length + 100:
                return texts[0][:most]
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
            for place, encoding in enumerate(encodings):
                # The longer text of a pair stays the longer, because it gets the odd token.
                kept = 100 + self._length * (3 if len(encoding) > min(map(len, encodings)) else 2)
                if len(encoding) > kept:
                    texts[place] = texts[place][: encoding.token_to_chars(kept)[0]]
        return tuple(texts) if texts[1:] else texts[0]

    def _target(self, label: Any) -> Any:
        if self.problem_type == REGRESSION:
            return np.float32(np.nan if label is None else label)
        if self.problem_type == SINGLE_LABEL:
            target = IGNORED if label is None else int(label)
            return np.array([target], np.float32) if self.is_sigmoid else target
        if label is None:
            return np.full(len(self.labels), IGNORED, np.float32)
        return np.isin(np.arange(len(self.labels)), label).astype(np.float32)

    def _answer(self, label: Any) -> Answer:
        if self.problem_type == MULTI_LABEL:
            return {"labels": [self.labels[number] for number in label]}
        return {"value": float(label)} if self.problem_type == REGRESSION else {"label": self.labels[label]}

    def _sigmoid_answer(self, logit: float, sigmoids: list[float]) -> Answer:
        threshold, score = self._settings.get("multi_label_threshold", 0.5), {"score": round(sigmoids[0], 6)}
        if self.is_sigmoid:  # its score is the sigmoid whichever label is given, as in transformers
            return self._answer(sigmoids[0] > threshold) | score
        if self.problem_type == REGRESSION:
            is_reranker = self._settings.get("function_to_apply") == "sigmoid"
            return self._answer(round(logit, 6)) | (score if is_reranker else {})
        given = sorted((n for n, sigmoid in enumerate(sigmoids) if sigmoid > threshold), key=lambda n: -sigmoids[n])
        return self._answer(given) | {"scores": [round(sigmoids[number], 6) for number in given]}

    def _counts(self, tallies: np.ndarray) -> np.ndarray:
        """Return how often each label was predicted, was true, and was both: [3, labels]."""
        if self.problem_type == MULTI_LABEL:
            return tallies.sum(axis=0).reshape(3, -1)
        given, true = tallies[:, :2].astype(np.intp, copy=False).T
        return np.array([np.bincount(ids, minlength=len(self.labels)) for ids in (given, true, true[given == true])])

    def _count_scores(self, predicted: np.ndarray, true: np.ndarray, both: np.ndarray) -> dict[str, float]:
        """These equal scikit-learn's, which are too slow for the thousands of resamples of a bootstrap."""
        predicted, true = predicted.astype(float), true.astype(float)
        f1, rows = 2 * both / np.maximum(predicted + true, 1), true.sum()
        spread = (rows**2 - predicted @ predicted) * (rows**2 - true @ true)
        shares = {
            "accuracy": both.sum() / max(rows, 1),
            "micro_f1": 2 * both.sum() / max(predicted.sum() + rows, 1),
            "macro_f1": f1.sum() / max(np.count_nonzero(predicted + true), 1),  # of the labels that either side has
            "f1": f1[-1],
            "mcc": (both.sum() * rows - predicted @ true) / np.sqrt(spread) if spread > 0 else 0.0,
        }
        return {metric: 100 * float(shares[metric]) for metric in self._counted}


def _ranking_scores(probabilities: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    """Return scikit-learn's ROC AUC and average precision, in which equal probabilities share a threshold."""
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    hits, misses = (np.bincount(ranks, weights) for weights in (positive, ~positive))
    pairs = hits.sum() * misses.sum()
    auc = misses @ (np.cumsum(hits) - hits / 2) / pairs if pairs else 0.5
    precision = hits @ (np.cumsum(hits) / np.cumsum(hits + misses)) / max(hits.sum(), 1)
    return dict(zip(RANKING_METRICS, (100 * float(auc), 100 * float(precision)), strict=True))


def label_names(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the head's labels in the order of their ids."""
    return tuple(settings["id2label"][str(number)] for number in range(len(settings["id2label"])))


def class_names(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the labels that the data and the answers have. A classifier with one output has two."""
    labels = label_names(settings)
    return sigmoid_classes(labels[0]) if len(labels) == 1 and settings["problem_type"] == SINGLE_LABEL else labels


def sigmoid_classes(label: str) -> tuple[str, str]:
    """Return what to call the classes 0 and 1 of a model whose one output has this label."""
    return ("0", "1") if are_placeholders([label]) or parse_number(label) is not None else (f"not {label}", label)
