"""From entities as character offsets to a tag for each word.

An entity is trimmed of white space. A word is split where an entity ends at its punctuation, as in `Oslo-based`.
Otherwise the entity is widened to whole words, and if it overlaps a longer one it is left out; both are counted.
Offsets outside the text, or at odds with the `text` that the export gives, are an error unless they fit in UTF-16.
A rejected or skipped example is only text. Of Label Studio's annotations the ground truth counts, or else the last.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any

from compression_core.data.annotations import decision
from compression_core.data.chunks import OUTSIDE
from compression_core.errors import InputError

Span = tuple[int, int, str]  # its start, its end and its label

OFF_EDGE = "do not fall on token edges, and were widened to whole words"
OVERLAP = "overlap a longer or an earlier one, and were left out, since a word has one tag"
BLANK = "hold nothing but white space, and were left out"

_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type", "entity", "tag"))


def parse_span(entry: Any) -> Span | None:
    """Return the span that a list or an object gives, if it gives one."""
    if isinstance(entry, dict):
        entry = [next((entry[key] for key in keys if entry.get(key) is not None), None) for keys in _KEYS]
    match entry:
        case [int(start), int(end), str(label) | [str(label), *_], *_] if label.strip():
            return start, end, label.strip()
    return None


def read_spans(entries: Iterable[Any], text: str, place: str) -> list[Span]:
    """Return a row's distinct entities, after checking them against its text."""
    spans = []
    for entry in entries:
        fields = entry if isinstance(entry, dict) else {}
        if decision(fields) != "accept":
            continue
        if (span := parse_span(entry)) is None:
            raise InputError(f"{place}: {str(entry)[:60]} is not an entity; give its start, its end and its label")
        start, end, label = span
        if isinstance(quoted := fields.get("text"), str) and _words(text[start:end]) != _words(quoted):
            units = text.encode("utf-16-le", "surrogatepass")  # JavaScript counts an emoji as two characters
            start, end = (len(units[: 2 * offset].decode("utf-16-le", "replace")) for offset in (start, end))
            if _words(text[start:end]) != _words(quoted):
                raise InputError(
                    f"{place}: characters {span[0]} to {span[1]} are {text[span[0] : span[1]][:60]!r}, "
                    f"not {quoted[:60]!r}; correct the offsets, or export the text as it was annotated"
                )
        if not 0 <= start <= end <= len(text):
            raise InputError(
                f"{place}: an entity runs from {start} to {end}, but the text has {len(text)} "
                "characters; count characters from 0, and end an entity after its last"
            )
        spans.append((start, end, label))
    return list(dict.fromkeys(spans))


def tag_words(row: dict[str, Any], spans: Iterable[Span]) -> tuple[dict[str, Any], list[str]]:
    """Return the row with `tags`, and the fault of each entity that could not be kept as it is."""
    text, starts, ends = row["text"], list(row["starts"]), list(row["ends"])
    trimmed = [
        (end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip()), label)
        for start, end, label in spans
    ]
    for edge in {edge for span in trimmed for edge in span[:2]}:  # tokenizers part words at punctuation too
        word = bisect_right(ends, edge)
        if word < len(ends) and starts[word] < edge and re.search(r"[-.&'’,:_]", text[edge - 1 : edge + 1]):
            starts.insert(word + 1, edge)
            ends.insert(word, edge)

    tags, faults = [OUTSIDE] * len(starts), []
    for start, end, label in sorted(trimmed, key=lambda span: (span[0] - span[1], span[0])):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if start >= end or first >= stop:
            faults.append(BLANK)
            continue
        if (starts[first], ends[stop - 1]) != (start, end):
            faults.append(OFF_EDGE)
        if set(tags[first:stop]) == {OUTSIDE}:
            tags[first:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
        else:
            faults.append(OVERLAP)
    return row | {"starts": starts, "ends": ends, "tags": tags}, faults


def _words(text: str) -> list[str]:
    """Label Studio writes a line break in an entity as a backslash and an n."""
    return text.replace("\\n", "\n").split()
