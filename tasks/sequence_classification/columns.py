"""Which columns of a table hold the text, or the pair of texts, and the label."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from compression_core.data.headers import column_key, is_numeric
from compression_core.data.labels import label_key, label_text, shown
from compression_core.data.tables import Table
from compression_core.errors import InputError
from compression_core.terminal import warn

PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "title"),
    ("#1 String", "#2 String"),
    ("keyword", "abst"),
)
TEXTS = (
    *("text", "sentence", "text_a", "review", "review_text", "content", "comment", "comment_text"),
    *("utterance", "query", "tweet", "message", "body", "document", "文本", "句子", "评论", "内容"),
)
SURE_LABELS = ("label", "labels", "gold_label", "标签")
SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "rating", "分数")
LIKELY_LABELS = (
    *("category", "class", "target", "intent", "sentiment", "emotion", "topic", "polarity", "quality"),
    *("is_duplicate", "label_text", "label_name", "y", "类别", "分类", *SCORES),
)
KNOWN_NAMES = (*(name for pair in PAIRS for name in pair), *TEXTS, *SURE_LABELS, *LIKELY_LABELS)

_ID_NAME = re.compile(r"(.*[\W_])?(id|idx|index|qid|uid|guid|uuid)\d?_*|unnamed.*", re.IGNORECASE)
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")


@dataclass(frozen=True)
class Columns:
    """The columns that are read."""

    texts: tuple[str, ...]
    label: str | None = None
    flags: tuple[str, ...] = ()  # in place of `label`: a column of 0s and 1s for each label
    spans: str | None = None  # CLUE WSC's two spans, to be marked in the text


def choose_columns(
    table: Table,
    text_columns: Sequence[str],
    label_column: str | None,
    *,
    labelled: bool = True,
    labels: Sequence[str] = (),
    multi_label: bool = False,
) -> Columns:
    """Return the columns that the options name or, failing that, that their names or contents point to.

    `labels` are the model's, if it has any yet.
    """
    values = table.first_values()
    spans = next((name for name, cells in values.items() if cells and _holds_spans(cells[0])), None)
    if label_column is not None and label_column.lower() == "none" and table.find(label_column) is None:
        labelled, label_column = False, None
    label = table.column(label_column, "--label_column") if label_column is not None else None
    others = {name: cells for name, cells in values.items() if name not in (label, spans)}
    if text_columns:
        texts = tuple(table.column(name, "--text_columns") for name in text_columns)
        if len(texts) > 2 or len({*texts, label}) <= len(texts):
            raise InputError("--text_columns takes one column or two, different from each other and the label")
    else:
        texts = _texts_by_name(table, others) or _texts_by_content(table, others, labels)
    if labelled and len(table.columns) == 1:
        _check_for_inline_labels(table, values[texts[0]], labels)
    if not labelled or label is not None:
        return Columns(texts, label if labelled else None, spans=spans)

    others = {name: cells for name, cells in others.items() if name not in texts}
    if multi_label and table.has_header and not _present(table, SURE_LABELS, others):
        flags = [name for name, cells in others.items() if _are_flags(cells) and not _ID_NAME.fullmatch(name)]
        if labels and set(map(label_key, labels)) <= set(map(label_key, flags)):
            flags = [name for name in flags if label_key(name) in map(label_key, labels)]
        if len(flags) > 1:
            return Columns(texts, flags=tuple(flags))
    return Columns(texts, _label(table, others, labels), spans=spans)


def _check_for_inline_labels(table: Table, texts: Sequence[Any], labels: Sequence[str]) -> None:
    """Raise if what passes for plain text has a label at the start or the end of every line."""
    lines = [parts for text in texts if len(parts := re.split(r"[\s,;|]+", str(text).strip())) > 1]
    if len(lines) < max(4, len(texts)):
        return
    for side, place in (("starts", 0), ("ends", -1)):
        words = {line[place] for line in lines}
        are_labels = (word.isdecimal() or word.startswith("__label__") or _are_labels([word], labels) for word in words)
        if 1 < len(words) <= len(lines) / 2 and all(are_labels):
            raise InputError(
                f"{table.path}: every row {side} with what looks like a label ({shown(sorted(words), 4)}); "
                "put a tab between text and label, or give --label_column none if it is part of the text"
            )


def _present(table: Table, names: Sequence[str], among: dict[str, Any]) -> list[str]:
    return [found for name in names if (found := table.find(name)) in among and found is not None]


def _texts_by_name(table: Table, values: dict[str, list[Any]]) -> tuple[str, ...]:
    pairs = [found for pair in PAIRS if len(found := _present(table, pair, values)) == 2]
    choices = pairs or [[name] for name in _present(table, TEXTS, values)]
    if len(choices) > 1:
        raise _unclear(table, "text", [" with ".join(names) for names in choices])
    if choices:
        return tuple(choices[0])
    for pair in PAIRS:
        if pair[0] not in ("question", "query", "keyword") and (half := _present(table, pair, values)):
            raise InputError(
                f"{table.path} has {half[0]} but not both of {' and '.join(pair)}; "
                "name the text column, or the two, with --text_columns"
            )
    return ()


def _texts_by_content(table: Table, values: dict[str, list[Any]], labels: Sequence[str]) -> tuple[str, ...]:
    named = _present(table, (*SURE_LABELS, *LIKELY_LABELS), values)
    strings = {
        name: [cell for cell in cells if isinstance(cell, str) and cell.strip()]
        for name, cells in values.items()
        if name not in named and not _ID_NAME.fullmatch(name) and not _are_labels(cells, labels)
    }
    if len(table.columns) == 1 and not named:
        return table.columns
    wordy = {name: cells for name, cells in strings.items() if not all(map(is_numeric, cells))}
    prose = [name for name, cells in wordy.items() if _is_prose(cells)]
    if not prose:  # single words
        prose = [name for name, cells in wordy.items() if _variety(cells) > 0.5 and not _are_ids(cells)]
        if len(prose) > 1:
            raise _unclear(table, "text", prose)
    # Two columns of prose under unknown names may as well be a text and a remark on it.
    if len(prose) == len(table.columns) == 2 and all(cell.startswith(" ") for cell in wordy[prose[1]]):
        raise InputError(
            f"{table.path} may hold pairs, or sentences with a comma each; "
            "give --text_columns 1 2 for pairs, or end the file's name with .txt for plain text"
        )
    if len(prose) == 1 or (len(prose) == 2 and not table.has_header):
        return tuple(prose)
    raise _unclear(table, "text", prose or table.columns)


def _label(table: Table, values: dict[str, list[Any]], labels: Sequence[str]) -> str | None:
    named = _present(table, SURE_LABELS, values) or _present(table, LIKELY_LABELS, values)
    choices = named or [
        name
        for name, cells in values.items()
        if any(map(label_text, cells))
        and not _ID_NAME.fullmatch(name)
        and not _are_ids(cells)
        and not _is_prose([cell for cell in cells if isinstance(cell, str)])
    ]
    if len(choices) > 1:
        choices = [name for name in choices if _are_labels(values[name], labels)] or choices
    if len(choices) > 1:
        raise _unclear(table, "label", choices)
    if choices and not named and table.has_header:
        warn(f"{table.path}: the column {choices[0]} was taken for the labels; if not, give --label_column")
    return choices[0] if choices else None


def _unclear(table: Table, role: str, choices: Sequence[str]) -> InputError:
    remedy = {
        "text": "name one column, or two for a pair, with --text_columns",
        "label": "name one with --label_column, or give --label_column none. For a column of 0s and 1s "
        "a label, give --problem_type multi_label_classification",
    }
    which = "the columns" if table.has_header else "it has no header, and the columns"
    return InputError(f"{table.path}: {which} {shown(choices)} leave it unclear where the {role} is; {remedy[role]}")


def is_score_column(name: str | None) -> bool:
    """Tell whether a column's name suggests a measurement."""
    return column_key(name or "") in map(column_key, SCORES)


def _holds_spans(cell: Any) -> bool:
    return isinstance(cell, dict) and "span1_index" in cell and "span2_index" in cell


def _variety(cells: Sequence[Any]) -> float:
    return len(set(map(str, cells))) / max(1, len(cells))


def _is_prose(cells: Sequence[str]) -> bool:
    worded = [cell for cell in cells if not is_numeric(cell) and not cell.startswith("[")]
    words = sum(len(_WORD.findall(cell[:500])) for cell in worded) / max(1, len(cells))
    return words >= 4 or (words > 1.5 and _variety(cells) > 0.7)


def _are_labels(cells: Sequence[Any], labels: Sequence[str]) -> bool:
    keys = set(map(label_key, labels))
    return 2 * sum(label_key(label_text(cell)[:200]) in keys for cell in cells) > len(cells)


def _are_flags(cells: Sequence[Any]) -> bool:
    return all(label_key(label_text(cell)) in ("0", "1", "true", "false") for cell in cells)


def _are_ids(cells: Sequence[Any]) -> bool:
    """Tell whether no value repeats, and the values count upwards or are codes of letters and digits."""
    texts = list(map(label_text, cells))
    if len(texts) < 4 or _variety(texts) < 1:
        return False
    if all(text.isdecimal() and len(text) < 30 for text in texts):
        return all(int(a) < int(b) for a, b in pairwise(texts)) or all(len(text) > 3 for text in texts)
    return (
        not any(" " in text for text in texts)
        and sum(bool(re.search(r"\d", text)) and not is_numeric(text) for text in texts) > len(texts) / 4
    )
