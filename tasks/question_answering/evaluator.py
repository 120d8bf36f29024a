"""Questions to sliding windows, logits to answers, and answers to F1 and exact match."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from compression_core.errors import InputError
from compression_core.task import Answer, Feature, Row

from .metrics import f1_and_exact_match

NO_ANSWER = 0  # the position of [CLS], which stands for "the answer is not in this window"


@dataclass(frozen=True)
class Passage:
    """The part of a context that one window holds."""

    position: int  # of its first token in the window
    offsets: np.ndarray  # [tokens, 2]: where each token starts and ends in the context


Window = tuple[Passage, np.ndarray]  # with the start and end logits of the whole window: [2, length]


class Evaluator:
    """Made from the settings in `best/config.json` and the model's tokenizer."""

    metrics = ("f1", "exact_match")

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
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
            for feature in _drop_empty_windows(row, [*self._windows(example, row, pair)])
        ]

    def decode(
        self, rows: Sequence[Row], features: Sequence[Feature], logits: Sequence[Sequence[np.ndarray]]
    ) -> list[Answer]:
        windows: list[list[Window]] = [[] for _ in rows]
        for feature, (starts, ends) in zip(features, logits, strict=True):
            windows[feature.example].append((feature.notes, np.array([starts, ends])))
        return [self._answer(row["context"], own) for row, own in zip(rows, windows, strict=True)]

    def references(self, rows: Sequence[Row]) -> list[Answer]:
        return [{"answer": next(iter(row["answers"]), ""), "answers": list(row["answers"])} for row in rows]

    def tally(self, answers: Sequence[Answer], references: Sequence[Answer]) -> np.ndarray:
        pairs = [
            f1_and_exact_match(answer["answer"], gold.get("answers", [gold["answer"]]), self._settings["language"])
            for answer, gold in zip(answers, references, strict=True)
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
        answer = np.flatnonzero((offsets[:, 1] > row.get("start", -1)) & (offsets[:, 0] < row.get("end", -1)))

        stride = min(self._settings["doc_stride"], room)
        for first in range(0, max(len(context) - room, 0) + stride, stride):
            kept = frame.copy()
            kept[context[first : first + room]] = True
            is_held = len(answer) and first <= answer[0] and answer[-1] < first + room
            start, end = (answer[[0, -1]] - first + position).tolist() if is_held else (NO_ANSWER, NO_ANSWER)
            targets = {"start_logits": start, "end_logits": end} if "answers" in row else {}
            inputs = {"input_ids": ids[kept].tolist(), "token_type_ids": types[kept].tolist()}
            yield Feature(example, inputs, targets, Passage(position, offsets[first : first + room]))

    def _answer(self, context: str, windows: Sequence[Window]) -> Answer:
        # If none of the best starts and ends pair up, they are all looked at.
        best = self._best_span(windows, self._settings["n_best_size"]) or self._best_span(windows, None)
        null_logit, null_window = min(((float(w[1][:, NO_ANSWER].sum()), w) for w in windows), key=itemgetter(0))
        threshold = self._settings["null_score_diff_threshold"] if self._settings["allow_no_answer"] else np.inf
        if best is None or null_logit - best[0] > threshold:
            score = round(float(_probabilities(null_window)[:, NO_ANSWER].prod()), 6)
            return {"answer": "", "start": None, "end": None, "score": score}
        _, window, first, last = best
        offsets = window[0].offsets
        text = context[offsets[first, 0] : offsets[last, 1]]
        start = int(offsets[last, 1]) - len(text.lstrip())  # SentencePiece counts the space before a word as part of it
        text = text.strip()
        score = _probability_of(text, last - first, context, window)
        return {"answer": text, "start": start, "end": start + len(text), "score": score}

    def _best_span(self, windows: Sequence[Window], n_best: int | None) -> tuple[float, Window, int, int] | None:
        """Return the best pair of `n_best` starts and ends: its summed logit, its window, and its passage's tokens."""
        spans = []
        for passage, logits in windows:
            position, offsets = passage.position, passage.offsets
            ranked = np.argsort(-logits, kind="stable")[:, :n_best]
            firsts, lasts = (best[(best >= position) & (best < position + len(offsets))] for best in ranked)
            lengths = lasts - firsts[:, None] + 1
            if (allowed := (lengths >= 1) & (lengths <= self._settings["max_answer_length"])).any():
                sums = np.where(allowed, logits[0, firsts, None] + logits[1, lasts], -np.inf)
                row, column = divmod(int(sums.argmax()), len(lasts))
                spans.append((float(sums.max()), (passage, logits), firsts[row] - position, lasts[column] - position))
        return max(spans, key=itemgetter(0), default=None)


def _probabilities(window: Window) -> np.ndarray:
    """Return those of a start and of an end, at [CLS] and then at each token of the passage, as in transformers."""
    passage, logits = window
    kept = logits[:, np.r_[NO_ANSWER, passage.position : passage.position + len(passage.offsets)]].astype(np.float64)
    powers = np.exp(kept - kept.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _probability_of(answer: str, extent: int, context: str, window: Window) -> float:
    """Return the probability that the window gives to the answer, summed over the places where it stands."""
    (starts, ends), offsets = _probabilities(window)[:, 1:], window[0].offsets
    spans = np.column_stack([offsets[: len(offsets) - extent, 0], offsets[extent:, 1]])
    products = starts[: len(spans)] * ends[extent:]
    likely = np.flatnonzero(products >= 1e-6 * products.max())
    same = [at for at in likely if context[slice(*spans[at])].strip().lower() == answer.lower()]
    return round(float(products[same].sum()), 6)


def _drop_empty_windows(row: Row, windows: list[Feature]) -> list[Feature]:
    """Return the windows that hold the answer, and a random few of the others if the row has a limit."""
    if "max_empty_windows" not in row:
        return windows
    empty = [index for index, window in enumerate(windows) if window.targets["start_logits"] == NO_ANSWER]
    random.Random(f"{row.get('window_seed', 0)} {row['question']}").shuffle(empty)
    dropped = set(empty[row["max_empty_windows"] :])
    return [window for index, window in enumerate(windows) if index not in dropped]
