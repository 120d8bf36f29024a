"""Which columns of a table hold the text, or the pair of texts, and the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from compression_core.data.headers import column_key, is_numeric, is_placeholder
from compression_core.data.labels import NO_LABEL, label_key, label_text, shown
from compression_core.data.tables import Table
from compression_core.errors import InputError
from compression_core.terminal import warn

from .evaluator import MULTI_LABEL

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
LABELS = ("label", "labels", "gold_label", "标签")
SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "rating", "分数")
LIKELY_LABELS = (
    *("category", "class", "target", "intent", "sentiment", "emotion", "topic", "polarity", "quality"),
    *("is_duplicate", "label_text", "label_name", "choice", "choices", "y", "类别", "分类", *SCORES),
)
KNOWN_NAMES = (*chain(*PAIRS), *TEXTS, *LABELS, *LIKELY_LABELS)
FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1}

_NUMBERED_LABEL = re.compile(r"(label|tag|category|class|topic|intent|emotion|genre|标签|类别)\d*")
_ID_NAME = re.compile(r"(.*[\W_])?(id|idx|index|qid|uid|guid|uuid)\d?_*|unnamed.*", re.IGNORECASE)
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")

Values = dict[str, list[Any]]  # the first cells of each column that has no role yet


@dataclass(frozen=True)
class Columns:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # several in a multi-label file: of 0s and 1s, or of the labels' names


def choose_columns(
    table: Table,
    text_columns: Sequence[str],
    label_column: str | None,
    *,
    labelled: bool = True,
    labels: Sequence[str] = (),
    problem_type: str | None = None,
) -> Columns:
    """Return the columns that the options name or else that their names, contents or the model's `labels` suggest."""
    if label_column and label_column.lower() == "none" and not table.find(label_column):
        labelled, label_column = False, None
    wanted = [] if label_column is None else [label_column] if table.find(label_column) else label_column.split(",")
    asked = [table.column(name.strip(), "--label_column") for name in wanted]
    values = {name: cells for name, cells in table.first_values().items() if name not in asked}
    texts = [table.column(name, "--text_columns") for name in text_columns]
    if len(texts) > 2 or len(set(texts) - set(asked)) < len(texts):
        raise InputError("--text_columns takes one column or two, different from each other and the label")
    texts = texts or _texts_by_name(table, values) or _texts_by_content(table, values, labels)
    if not labelled:
        return Columns(tuple(texts))
    if len(table.columns) == 1:
        _check_plain_text(table, values[texts[0]], labels)
    values = {name: cells for name, cells in values.items() if name not in texts and not _ID_NAME.fullmatch(name)}
    found = asked or _multi_label_columns(table, values, labels, problem_type) or _label_column(table, values, labels)
    return Columns(tuple(texts), tuple(found))


def is_score(name: str) -> bool:
    """Tell whether the name of a column or an output suggests a measurement."""
    return column_key(name) in map(column_key, SCORES)


def are_flags(cells: Sequence[Any]) -> bool:
    """Tell whether a column holds 0s and 1s, or booleans."""
    keys = {label_key(label_text(cell)) for cell in cells}.difference(NO_LABEL)
    return bool(keys) and keys <= FLAGS.keys()


def _texts_by_name(table: Table, values: Values) -> list[str]:
    pairs = [found for pair in PAIRS if len(found := _named(table, pair, values)) == 2]
    choices = pairs or [[name] for name in _named(table, TEXTS, values)]
    if len(choices) > 1:
        raise _unclear(table, "text", [" with ".join(names) for names in choices])
    for pair in () if choices else PAIRS:
        if pair[0] not in ("question", "query", "keyword") and (half := _named(table, pair, values)):
            raise InputError(
                f"{table.path} has {half[0]} but not both of {' and '.join(pair)}; "
                "name the text column, or the two, with --text_columns"
            )
    return choices[0] if choices else []


def _texts_by_content(table: Table, values: Values, labels: Sequence[str]) -> list[str]:
    named = _named(table, LABELS + LIKELY_LABELS, values)
    if len(table.columns) == len(values) == 1 and not named:
        return list(values)
    strings = {
        name: [cell for cell in cells if isinstance(cell, str) and cell.strip()]
        for name, cells in values.items()
        if name not in named and not _ID_NAME.fullmatch(name) and not _are_labels(cells, labels)
    }
    strings = {name: cells for name, cells in strings.items() if not all(map(is_numeric, cells))}
    prose = [name for name, cells in strings.items() if _is_prose(cells)]
    if len(prose) == len(table.columns) == 2 and all(cell.startswith(" ") for cell in strings[prose[1]]):
        raise InputError(
            f"{table.path} may hold pairs, or sentences with a comma each; "
            "give --text_columns 1 2 for pairs, or end the file's name with .txt for plain text"
        )
    # Under unknown names, two columns of prose may as well be a text and a remark on it.
    if len(prose) == 2 and not table.has_header:
        return prose
    choices = prose or [name for name, cells in strings.items() if _variety(cells) > 0.5 and not _are_ids(cells)]
    if len(choices) != 1:
        raise _unclear(table, "text", choices or table.columns)
    return choices


def _multi_label_columns(table: Table, values: Values, labels: Sequence[str], problem_type: str | None) -> list[str]:
    """Return the columns that are named after the model's labels, or that share a row's labels between them."""
    if not table.has_header:
        return []
    keys, named = set(map(label_key, labels)), _named(table, LABELS, values)
    flags = [name for name, cells in values.items() if are_flags(cells)]
    if not named and keys and keys <= set(map(label_key, flags)):
        return [name for name in flags if label_key(name) in keys]
    if problem_type not in (None, MULTI_LABEL) or len(labels) == 1:
        return []
    stems = {name: match[1] for name in values if (match := _NUMBERED_LABEL.fullmatch(column_key(name)))}
    numbered = [name for name, stem in stems.items() if [*stems.values()].count(stem) > 1]
    if len({stems[name] for name in numbered}) == 1 and set(named) <= set(numbered):
        return numbered
    if problem_type is None or named:
        return []
    texts = {name: filter(None, map(label_text, cells)) for name, cells in values.items()}
    names = [name for name in values if _are_labels([x for x in texts[name] if not is_placeholder(x)], labels)]
    return next((several for several in (flags, names) if len(several) > 1), [])


def _label_column(table: Table, values: Values, labels: Sequence[str]) -> list[str]:
    named = _named(table, LABELS, values) or _named(table, LIKELY_LABELS, values)
    choices = named or [
        name
        for name, cells in values.items()
        if any(map(label_text, cells)) and not _are_ids(cells) and not _is_prose([x for x in cells if type(x) is str])
    ]
    choices = [name for name in choices if _are_labels(values[name], labels)] or choices
    if len(choices) > 1:
        raise _unclear(table, "label", choices)
    if choices and not named and table.has_header:
        warn(f"{table.path}: the column {choices[0]} was taken for the labels; if not, give --label_column")
    return choices


def _check_plain_text(table: Table, texts: Sequence[Any], labels: Sequence[str]) -> None:
    """Raise if what passes for plain text has a label at the start or the end of every line."""
    lines = [re.split(r"[\s,;|]+", str(text).strip()) for text in texts]
    if len(lines) < 4 or min(map(len, lines)) < 2:
        return
    for side, place in (("starts", 0), ("ends", -1)):
        words = {line[place] for line in lines}
        if 1 < len(words) <= len(lines) / 2 and all(word.isdecimal() or _are_labels([word], labels) for word in words):
            raise InputError(
                f"{table.path}: every row {side} with what looks like a label ({shown(sorted(words), 4)}); "
                "put a tab between text and label, or give --label_column none if it is part of the text"
            )


def _named(table: Table, names: Sequence[str], values: Values) -> list[str]:
    return [column for column in filter(None, map(table.find, names)) if column in values]


def _unclear(table: Table, role: str, choices: Sequence[str]) -> InputError:
    remedy = {
        "text": "name one column, or two for a pair, with --text_columns",
        "label": "name one with --label_column, or give --label_column none. If a row's labels are spread over "
        "several, name them all, with commas between",
    }
    which = "the columns" if table.has_header else "it has no header, and the columns"
    return InputError(f"{table.path}: {which} {shown(choices)} leave it unclear where the {role} is; {remedy[role]}")


def _variety(cells: Sequence[Any]) -> float:
    return len(set(map(str, cells))) / max(1, len(cells))


def _is_prose(cells: Sequence[str]) -> bool:
    worded = [cell for cell in cells if not is_numeric(cell) and not cell.startswith("[")]
    words = sum(len(_WORD.findall(cell[:500])) for cell in worded) / max(1, len(cells))
    return words >= 4 or (words > 1.5 and _variety(cells) > 0.7)


def _are_labels(cells: Sequence[Any], labels: Sequence[str]) -> bool:
    keys = set(map(label_key, labels))
    return 2 * sum(label_key(label_text(cell)[:200]) in keys for cell in cells) > len(cells)


def _are_ids(cells: Sequence[Any]) -> bool:
    """Tell whether no value repeats, and the values count upwards or are codes of letters and digits."""
    texts = list(map(label_text, cells))
    if len(texts) < 4 or _variety(texts) < 1 or any(" " in text for text in texts):
        return False
    if all(text.isdecimal() and len(text) < 30 for text in texts):
        return all(int(a) < int(b) for a, b in pairwise(texts)) or min(map(len, texts)) > 3
    return sum(bool(re.search(r"\d", text)) and not is_numeric(text) for text in texts) > len(texts) / 4
