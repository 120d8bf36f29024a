"""Which columns of a table hold the text, or the pair of texts, and the label."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from compression_core.data.headers import column_key, is_numeric, is_placeholder
from compression_core.data.labels import NO_LABEL, label_key, label_text, shown
from compression_core.data.tables import Table
from compression_core.errors import InputError
from compression_core.terminal import warn

from .targets import MULTI_LABEL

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
    *("is_duplicate", "label_text", "label_name", "choice", "choices", "y", "类别", "分类", *SCORES),
)
KNOWN_NAMES = (*(name for pair in PAIRS for name in pair), *TEXTS, *SURE_LABELS, *LIKELY_LABELS)

_NUMBERED_LABEL = re.compile(r"(label|tag|category|class|topic|intent|emotion|genre|标签|类别)\d*")
_ID_NAME = re.compile(r"(.*[\W_])?(id|idx|index|qid|uid|guid|uuid)\d?_*|unnamed.*", re.IGNORECASE)
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")


@dataclass(frozen=True)
class Columns:
    """The columns that are read."""

    texts: tuple[str, ...]
    label: str | None = None
    flags: tuple[str, ...] = ()  # in place of `label`: a column of 0s and 1s for each label
    names: tuple[str, ...] = ()  # or several columns, each with the name of one of a row's labels
    spans: str | None = None  # CLUE WSC's two spans, to be marked in the text


def choose_columns(
    table: Table,
    text_columns: Sequence[str],
    label_column: str | None,
    *,
    labelled: bool = True,
    labels: Sequence[str] = (),
    problem_type: str | None = None,
) -> Columns:
    """Return the columns that the options name or, failing that, that their names or contents point to.

    `labels` are the model's, if it has any yet.
    """
    values = table.first_values()
    spans = next((name for name, cells in values.items() if cells and _holds_spans(cells[0])), None)
    if label_column is not None and label_column.lower() == "none" and table.find(label_column) is None:
        labelled, label_column = False, None
    wanted = [] if label_column is None else [label_column] if table.find(label_column) else label_column.split(",")
    asked = [table.column(name.strip(), "--label_column") for name in wanted]
    others = {name: cells for name, cells in values.items() if name not in (*asked, spans)}
    if text_columns:
        texts = tuple(table.column(name, "--text_columns") for name in text_columns)
        if len(texts) > 2 or len({*texts} - {*asked}) < len(texts):
            raise InputError("--text_columns takes one column or two, different from each other and the label")
    else:
        texts = _texts_by_name(table, others) or _texts_by_content(table, others, labels)
    if labelled and len(table.columns) == 1:
        _check_for_inline_labels(table, values[texts[0]], labels)
    if not labelled:
        return Columns(texts, spans=spans)
    others = {name: cells for name, cells in others.items() if name not in texts}
    several = asked or (_label_columns(table, others, labels, problem_type) if table.has_header else [])
    if len(several) < 2:
        return Columns(texts, several[0] if several else _label(table, others, labels), spans=spans)
    if all(_are_flags(values[name]) for name in several):
        return Columns(texts, flags=tuple(several))
    return Columns(texts, names=tuple(several))


def _label_columns(
    table: Table, values: dict[str, list[Any]], labels: Sequence[str], problem_type: str | None
) -> list[str]:
    """Return the columns that the model's labels name, or that share a row's labels between them."""
    keys, sure = set(map(label_key, labels)), _present(table, SURE_LABELS, values)
    flags = [name for name, cells in values.items() if _are_flags(cells) and not _ID_NAME.fullmatch(name)]
    if not sure and keys and keys <= set(map(label_key, flags)):
        return [name for name in flags if label_key(name) in keys]
    if problem_type not in (None, MULTI_LABEL) or len(labels) == 1:
        return []
    stems = {name: match[1] for name in values if (match := _NUMBERED_LABEL.fullmatch(column_key(name)))}
    numbered = [name for name, stem in stems.items() if [*stems.values()].count(stem) > 1]
    if len({stems[name] for name in numbered}) == 1 and set(sure) <= set(numbered):
        return numbered
    if problem_type is None or sure:
        return []
    filled = {name: [cell for cell in cells if not _is_blank(cell)] for name, cells in values.items()}
    several = flags if len(flags) > 1 else [name for name, cells in filled.items() if _are_labels(cells, labels)]
    return several if len(several) > 1 else []


def _check_for_inline_labels(table: Table, texts: Sequence[Any], labels: Sequence[str]) -> None:
    """Raise if what passes for plain text has a label at the start or the end of every line."""
    lines = [parts for text in texts if len(parts := re.split(r"[\s,;|]+", str(text).strip())) > 1]
    if len(lines) < max(4, len(texts)):
        return
    for side, place in (("starts", 0), ("ends", -1)):
        words = {line[place] for line in lines}
        are_labels = (word.isdecimal() or _are_labels([word], labels) for word in words)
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
        "label": "name one with --label_column, or give --label_column none. If a row's labels are spread over "
        "several, name them all, with commas between",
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
    keys = {label_key(label_text(cell)) for cell in cells} - {*NO_LABEL}
    return bool(keys) and keys <= {"0", "1", "true", "false"}


def _is_blank(cell: Any) -> bool:
    return not label_text(cell) or is_placeholder(label_text(cell))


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
