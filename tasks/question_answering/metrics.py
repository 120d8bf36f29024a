"""Exact match and F1 of one answer: SQuAD's rules for English, and CMRC 2018's for Chinese."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

_SQUAD_MARKS = str.maketrans("", "", string.punctuation)
_CMRC_MARKS = str.maketrans("", "", "`-:_*^/\\~+=，。：？！“”；’《》·、「」（）－～『』")
# A Chinese character, or a mark that the Treebank rules split off, is a token; so is each run of the rest.
_CMRC_TOKEN = re.compile(r"""(?:[^\s\u4e00-\u9fa5,;@#$%&?!()\[\]{}<>"]|,(?=\d))+|\S""")


@dataclass(frozen=True)
class Metric:
    """How one language's answers are compared."""

    normalise: Callable[[str], str]
    split: Callable[[str], list[str]]
    overlap: Callable[[list[str], list[str]], int]

    def compare(self, answer: str, golds: Sequence[str]) -> tuple[float, float]:
        """Return the best F1 and exact match, from 0 to 1. No gold answer means that there is none."""
        answer = self.normalise(answer)
        golds = [gold for gold in map(self.normalise, golds) if gold] or [""]
        if answer in golds:
            return 1.0, 1.0
        return max(self._f1(self.split(answer), self.split(gold)) for gold in golds), 0.0

    def _f1(self, found: list[str], wanted: list[str]) -> float:
        return 2 * self.overlap(found, wanted) / max(len(found) + len(wanted), 1)


def _squad_text(text: str) -> str:
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_SQUAD_MARKS)).split())


def _cmrc_text(text: str) -> str:
    return text.lower().strip().translate(_CMRC_MARKS)


def _shared_tokens(found: list[str], wanted: list[str]) -> int:
    return (Counter(found) & Counter(wanted)).total()


def _longest_shared_run(found: list[str], wanted: list[str]) -> int:
    return SequenceMatcher(None, found, wanted, autojunk=False).find_longest_match().size


METRICS = {
    "en": Metric(_squad_text, str.split, _shared_tokens),
    "zh": Metric(_cmrc_text, _CMRC_TOKEN.findall, _longest_shared_run),
}
