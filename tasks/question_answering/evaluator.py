"""Questions to sliding windows, logits to answers, and answers to F1 and exact match."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from compression_core.errors import InputError
from compression_core.task import Answer, Feature, Row

from .metrics import METRICS

NO_ANSWER = 0
"""The position of `[CLS]`, which stands for "the answer is not in this window"."""


@dataclass(frozen=True)
class Passage:
    """The part of a context that one window holds."""

    position: int  # of its first token in the window
    offsets: np.ndarray  # [tokens, 2]: where each token starts and ends in the context


class Evaluator:
    """A row is a `question`, a `context` and, when labelled, the gold `answers` and a `start` and `end`.

    Those are the character offsets of the answer to train on, or -1 where there is none. A training row may
    also have `max_empty_windows`, with a `window_seed`.
    """

    metrics = ("f1", "exact_match")

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._metric = METRICS[settings["language"]]
        markers = tokenizer.num_special_tokens_to_add(is_pair=True)
        self._room = settings["max_seq_length"] - markers
        if self._room < 2:
            raise InputError(
                f"--max_seq_length is {settings['max_seq_length']}, which has no room for a question and "
                f"a context beside {markers} special tokens; 384 is usual"
            )

    def encode(self, rows: Sequence[Row]) -> list[Feature]:
        pairs = self._tokenizer.encode_batch([(row["question"].strip(), row["context"]) for row in rows])
        return [
            feature
            for example, (row, pair) in enumerate(zip(rows, pairs, strict=True))
            for feature in _thinned(row, [*self._windows(example, row, pair)])
        ]

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        windows: list[list[_Window]] = [[] for _ in rows]
        for feature, (starts, ends) in zip(features, logits, strict=True):
            windows[feature.example].append(_Window(feature.notes, starts, ends))
        return [self._answer(row["context"], own) for row, own in zip(rows, windows, strict=True)]

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        return [{"answer": next(iter(row["answers"]), ""), "answers": list(row["answers"])} for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        pairs = [
            self._metric.compare(answer["answer"], reference.get("answers", [reference["answer"]]))
            for answer, reference in zip(answers, references, strict=True)
        ]
        return np.array(pairs).reshape(len(pairs), len(self.metrics))

    def scores(self, tallies: np.ndarray) -> dict[str, float]:
        return dict(zip(self.metrics, (100 * tallies.sum(axis=0) / max(len(tallies), 1)).tolist(), strict=True))

    def _windows(self, example: int, row: Row, pair: Encoding) -> Iterator[Feature]:
        """Yield the question beside each stretch of the context; together they hold every token of it."""
        ids, types, sides = np.array(pair.ids), np.array(pair.type_ids), pair.sequence_ids
        question, context = (
            np.array([position for position, side in enumerate(sides) if side == wanted], dtype=np.intp)
            for wanted in (0, 1)
        )
        # However long the question is, half of the room is there for a context that needs it.
        asked = min(self._settings["max_query_length"], max(self._room - len(context), self._room // 2))
        room = self._room - min(asked, len(question))
        frame = np.array([side is None for side in sides])
        frame[question[:asked]] = True
        position = int(frame[: context[0]].sum()) if len(context) else 0
        offsets = np.array(pair.offsets, dtype=np.int32)[context]
        answer = _tokens_between(offsets, row["start"], row["end"]) if "answers" in row else None

        stride = min(self._settings["doc_stride"], room)
        for first in range(0, max(len(context) - room, 0) + stride, stride):
            kept = frame.copy()
            kept[context[first : first + room]] = True
            targets = {}
            if answer is not None:
                held = len(answer) and first <= answer[0] and answer[-1] < first + room
                span = (answer[[0, -1]] - first + position).tolist() if held else [NO_ANSWER, NO_ANSWER]
                targets = {"start_logits": span[0], "end_logits": span[1]}
            inputs = {"input_ids": ids[kept].tolist(), "token_type_ids": types[kept].tolist()}
            yield Feature(example, inputs, targets, Passage(position, offsets[first : first + room]))

    def _answer(self, context: str, windows: Sequence[_Window]) -> Answer:
        settings = self._settings
        limits = settings["n_best_size"], settings["max_answer_length"]
        spans = [span for window in windows if (span := window.best_span(*limits))]
        if not spans:  # none of the best starts and ends pair up, so look at them all
            spans = [span for window in windows if (span := window.best_span(None, limits[1]))]
        best = max(spans, key=lambda span: span.logit, default=None)
        surest = min(windows, key=lambda window: window.no_answer_logit)
        if best is None or (
            settings["allow_no_answer"] and surest.no_answer_logit - best.logit > settings["null_score_diff_threshold"]
        ):
            return {"answer": "", "start": None, "end": None, "score": surest.share(surest.no_answer_logit)}
        text = context[best.start : best.end]
        start = best.end - len(text.lstrip())  # SentencePiece counts the space before a word as part of it
        text = text.strip()
        return {
            "answer": text,
            "start": start,
            "end": start + len(text),
            "score": best.window.share(best.logit),
        }


@dataclass(frozen=True)
class _Span:
    window: _Window
    logit: float  # of its start plus its end
    start: int
    end: int


@dataclass(frozen=True)
class _Window:
    """A passage with the model's logits for the whole of its window."""

    passage: Passage
    starts: np.ndarray
    ends: np.ndarray

    @property
    def no_answer_logit(self) -> float:
        return float(self.starts[NO_ANSWER] + self.ends[NO_ANSWER])

    def best_span(self, n_best: int | None, longest: int) -> _Span | None:
        """Return the best span in the passage between one of the `n_best` starts and one of the ends."""
        position, offsets = self.passage.position, self.passage.offsets
        firsts, lasts = (
            best[(best >= position) & (best < position + len(offsets))]
            for best in (np.argsort(-logits, kind="stable")[:n_best] for logits in (self.starts, self.ends))
        )
        lengths = lasts - firsts[:, None] + 1
        allowed = (lengths >= 1) & (lengths <= longest)
        if not allowed.any():
            return None
        sums = np.where(allowed, self.starts[firsts, None] + self.ends[lasts], -np.inf)
        row, column = divmod(int(sums.argmax()), len(lasts))
        start, end = offsets[firsts[row] - position, 0], offsets[lasts[column] - position, 1]
        return _Span(self, float(sums[row, column]), int(start), int(end))

    def share(self, logit: float) -> float:
        """Return the probability of a start times that of an end, given the sum of their logits."""
        totals = (side.max() + np.log(np.exp(side - side.max()).sum()) for side in (self.starts, self.ends))
        return round(float(np.exp(logit - sum(totals))), 6)


def _thinned(row: Row, windows: list[Feature]) -> list[Feature]:
    """Return the windows that hold the answer, and a random few of the others if the row has a limit."""
    if "max_empty_windows" not in row:
        return windows
    empty = [index for index, window in enumerate(windows) if window.targets["start_logits"] == NO_ANSWER]
    random.Random(f"{row.get('window_seed', 0)} {row['question']}").shuffle(empty)
    dropped = set(empty[row["max_empty_windows"] :])
    return [window for index, window in enumerate(windows) if index not in dropped]


def _tokens_between(offsets: np.ndarray, start: int, end: int) -> np.ndarray:
    return np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
