"""F1 and exact match of one answer: SQuAD's rules for English, and CMRC 2018's for Chinese.

CMRC's own script splits Latin text with NLTK, so F1 can differ slightly on contractions and final full stops.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

_SQUAD_MARKS = str.maketrans("", "", string.punctuation)
_CMRC_MARKS = str.maketrans("", "", "`-:_*^/\\~+=，。：？！“”；’《》·、「」（）－～『』")
# A Chinese character, or a mark that the Treebank rules split off, is a token; so is each run of the rest.
_CMRC_TOKEN = re.compile(r"""(?:[^\s\u4e00-\u9fa5,;@#$%&?!()\[\]{}<>"]|,(?=\d))+|\S""")


def f1_and_exact_match(answer: str, golds: Sequence[str], language: str) -> tuple[float, float]:
    """Return the best of each over the gold answers, from 0 to 1. No gold answer means that there is none."""
    answer = _normalise(answer, language)
    golds = [text for gold in golds if (text := _normalise(gold, language))] or [""]
    return (1.0, 1.0) if answer in golds else (max(_f1(answer, gold, language) for gold in golds), 0.0)


def _normalise(text: str, language: str) -> str:
    if language == "zh":
        return text.lower().strip().translate(_CMRC_MARKS)
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_SQUAD_MARKS)).split())


def _f1(answer: str, gold: str, language: str) -> float:
    if language == "zh":
        found, wanted = _CMRC_TOKEN.findall(answer), _CMRC_TOKEN.findall(gold)
        shared = SequenceMatcher(None, found, wanted, autojunk=False).find_longest_match().size
    else:
        found, wanted = answer.split(), gold.split()
        shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / max(len(found) + len(wanted), 1)
