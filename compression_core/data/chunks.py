"""Chunks: tags in any scheme to typed spans and back, and the counts behind chunk F1."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from seqeval.metrics.sequence_labeling import get_entities

from compression_core.data.words import JOINED, SKIPPED
from compression_core.errors import InputError
from compression_core.options import suggestion
from compression_core.task import IGNORED, Row

OUTSIDE = "O"
Entity = dict[str, Any]

_PREFIXED = re.compile(r"(?P<mark>[BIESLUM])[-_](?P<type>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<mark>[BIESLUM])", re.IGNORECASE)
_MARKS = dict(zip("BIESLUM", "BIESESI", strict=True))  # BILOU and BMES are BIOES in other letters
# Each scheme's marks for a chunk of one word, and for the first, inner and last words of a longer one.
_SCHEMES = {"IOB1": tuple("IIII"), "IOB2": tuple("BBII"), "BIOES": tuple("SBIE")}
# What stands in for a mark that a model lacks, best first.
_FALLBACKS = {"B": "BISE", "I": "IBES", "E": "EIBS", "S": "SBIE"}


class UnknownTagError(InputError):
    """The data has a tag that the model cannot give."""


def looks_like_tag(text: str) -> bool:
    marked = " " not in text and bool(_PREFIXED.fullmatch(text) or _SUFFIXED.fullmatch(text))
    return marked or text.upper() == OUTSIDE


def standard_tags(names: Iterable[str]) -> dict[str, str]:
    """Return seqeval's spelling of each tag of one tag set. A name that does not fit the rest is left out.

    Without any marks, a run of one tag is a chunk, unless there is no `O` either, as with parts of speech:
    then each word is a chunk, and chunk F1 is accuracy.
    """
    names = list(names)
    outside = {name: OUTSIDE for name in names if name.upper() == OUTSIDE}
    inside = [name for name in names if name not in outside]
    if "B" in inside and _MARKS.keys() >= set(inside):  # word segmentation has marks and no types
        return outside | {name: f"{_MARKS[name]}-chunk" for name in inside}
    prefixed, suffixed = (
        [match for name in inside if (match := style.fullmatch(name))] for style in (_PREFIXED, _SUFFIXED)
    )
    if marked := max(prefixed, suffixed, key=len):
        return outside | {match[0]: f"{_MARKS[match['mark'].upper()]}-{match['type']}" for match in marked}
    return outside | {name: f"{'I' if outside else 'S'}-{name}" for name in inside}


def scheme_of(tags: Iterable[str]) -> str:
    """Return the scheme that a set of standard tags suggests. IOB1 with every `B-` tag looks like IOB2."""
    tags = set(tags)
    if any(tag[0] in "ES" for tag in tags):
        return "BIOES"
    return "IOB1" if any(tag[0] == "I" and f"B{tag[1:]}" not in tags for tag in tags) else "IOB2"


def new_labels(tags: Iterable[str], scheme: str | None = None) -> tuple[str, ...]:
    """Return the labels of a new head for data with these standard tags: every mark for every type."""
    tags = set(tags)
    types = sorted({tag[2:] for tag in tags - {OUTSIDE}})
    if all(tag[0] == "S" for tag in tags):
        return tuple(types)
    marks = "BIES" if (scheme or scheme_of(tags)) == "BIOES" else "BI"
    return (OUTSIDE, *(f"{mark}-{kind}" for kind in types for mark in marks))


class TagSet:
    """A model's labels. Data in any scheme meets them by way of its chunks."""

    def __init__(self, labels: Sequence[str], scheme: str | None = None, remedy: str = "") -> None:
        self._remedy = f", or {remedy}" if remedy else ""  # for a tag that the model lacks
        standard = standard_tags(labels)
        self.labels = tuple(labels)
        self.scheme = scheme or scheme_of(standard.values())
        self._tags = [standard.get(label, OUTSIDE) for label in labels]  # `PAD` and the like mark no chunk
        self._ids = {standard[label]: index for index, label in enumerate(labels) if label in standard}
        self.types = tuple(sorted({tag[2:] for tag in self._ids if tag != OUTSIDE}))

    def adopt(self, tag: str, place: str) -> str:
        """Return a standard tag with its type spelled as the model spells it. `place` is for the error."""
        if tag in self._ids or tag[2:] in self.types:
            return tag
        alike = [kind for kind in self.types if kind.casefold() == tag[2:].casefold()]
        if len(alike) != 1:
            kind = tag[2:] or tag
            raise UnknownTagError(
                f"{place}: the model has no label for {kind!r}{suggestion(kind, self.types)}; it knows "
                f"{', '.join(self.types)}. Rename the tag{self._remedy}"
            )
        return tag[:2] + alike[0]

    def label_ids(self, tags: Sequence[str | None]) -> list[int]:
        """Return each word's label in the model's scheme, from standard tags in any scheme. None gives IGNORED."""
        given = [tag for tag in tags if tag is not None]
        ids = [self._ids.get(OUTSIDE, 0)] * len(given)
        single, opening, inner, closing = _SCHEMES[self.scheme]
        before = None
        for kind, first, last in get_entities(given):
            marks = single if first == last else opening + inner * (last - first - 1) + closing
            if self.scheme == "IOB1" and before == (kind, first - 1):
                marks = "B" + marks[1:]
            ids[first : last + 1] = [self._label_id(mark, kind) for mark in marks]
            before = kind, last
        rest = iter(ids)
        return [IGNORED if tag is None else next(rest) for tag in tags]

    def entities(self, row: Row, label_ids: Sequence[int]) -> list[Entity]:
        """Return the entities that one label for each of the row's words marks.

        In a tagged row, the words without a tag are passed over, as they are in its gold entities.
        """
        tags: list[str | None] = [None] * len(label_ids)
        ends, gold, last = list(row["ends"]), row.get("tags"), 0
        for word, label in enumerate(label_ids):
            if label == JOINED:
                ends[last] = ends[word]
            elif label != SKIPPED:
                last = word
                tags[word] = None if gold and gold[word] is None else self._tags[label]
        return entities({**row, "ends": ends}, tags)

    def count(self, found: Sequence[Sequence[Entity]], wanted: Sequence[Sequence[Entity]]) -> np.ndarray:
        """Return, for each sentence, the correct, found and wanted chunks by type: [sentences, 3 * types]."""
        column = {kind: index for index, kind in enumerate(self.types)}
        counts = np.zeros((len(found), 3, len(self.types)), dtype=np.int32)
        for sentence, (ours, theirs) in enumerate(zip(map(_spans, found), map(_spans, wanted), strict=True)):
            for part, spans in enumerate((ours & theirs, ours, theirs)):
                for kind, _, _ in spans:
                    counts[sentence, part, column[kind]] += 1
        return counts.reshape(len(found), 3 * len(self.types))

    def scores(self, counts: np.ndarray) -> dict[str, float]:
        """Return seqeval's scores, from 0 to 100, from any selection of rows of `count`."""
        correct, found, wanted = counts.sum(axis=0).reshape(3, len(self.types))
        by_type = 200 * correct / np.maximum(found + wanted, 1)
        return {
            "f1": float(200 * correct.sum() / max(found.sum() + wanted.sum(), 1)),
            "precision": float(100 * correct.sum() / max(found.sum(), 1)),
            "recall": float(100 * correct.sum() / max(wanted.sum(), 1)),
            "macro_f1": float(by_type.sum() / max(np.count_nonzero(found + wanted), 1)),
        } | {f"f1_{kind}": score for kind, score in zip(self.types, by_type.tolist(), strict=True)}

    def class_scores(self, counts: np.ndarray) -> dict[str, float]:
        """Return the F1 of each type that some sentence should have."""
        scores, wanted = self.scores(counts), counts.sum(axis=0).reshape(3, len(self.types))[2]
        return {kind: scores[f"f1_{kind}"] for kind, count in zip(self.types, wanted, strict=True) if count}

    def _label_id(self, mark: str, kind: str) -> int:
        return next(self._ids[tag] for other in _FALLBACKS[mark] if (tag := f"{other}-{kind}") in self._ids)


def translate_tags(places: Mapping[str, str], model: TagSet | None, earlier: Iterable[str]) -> dict[str, str]:
    """Return the standard spelling of each tag of a file, given where in it each first occurs.

    Types take the model's letter case or, without a model, that of the `earlier` files' standard tags.
    """
    standard = standard_tags(places)
    translated: dict[str, str] = {}
    spellings = {tag[2:].casefold(): tag[2:] for tag in earlier}
    for name, place in places.items():
        if name not in standard:
            raise InputError(
                f"{place}: the tag {name!r} is not like the others; write the letter O, or a mark and a "
                "type as in B-PER"
            )
        tag = standard[name]
        if model:
            translated[name] = model.adopt(tag, place)
        else:
            translated[name] = tag[:2] + spellings.setdefault(tag[2:].casefold(), tag[2:])
    return translated


def entities(row: Row, tags: Sequence[str | None]) -> list[Entity]:
    """Return the chunks of a row's standard tags, with their text and character offsets into the row's.

    A word whose tag is None starts, ends and breaks no chunk.
    """
    words = [word for word, tag in enumerate(tags) if tag is not None]
    chunks = get_entities([tags[word] for word in words])
    spans = [(kind, row["starts"][words[first]], row["ends"][words[last]]) for kind, first, last in chunks]
    return [{"type": kind, "text": row["text"][start:end], "start": start, "end": end} for kind, start, end in spans]


def _spans(found: Iterable[Mapping[str, Any]]) -> set[tuple[str, int, int]]:
    return {(entity["type"], entity["start"], entity["end"]) for entity in found}
