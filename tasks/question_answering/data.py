"""Questions and their contexts from SQuAD's nested JSON, or from any flat table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import as_path
from compression_core.data.headers import column_key
from compression_core.data.labels import label_text
from compression_core.data.store import column_values, store_rows
from compression_core.data.tables import Table, not_too_long, read_table
from compression_core.data.taken_columns import note_columns
from compression_core.errors import InputError
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say, warn

from .answers import Gold, Locator, parse_cell

QUESTIONS = ("question", "query", "query_text", "question_text")
CONTEXTS = ("context", "passage", "paragraph", "context_text", "document", "text")
ANSWERS = ("answers", "answer", "answer_text", "answers_text")
STARTS = ("answer_start", "answers_answer_start", "answer_starts", "start", "start_position")
_LEVELS = ("data", "paragraphs", "qas")
_RARE = 0.02  # data that is meant to have unanswerable questions has far more of them


@dataclass
class Reader:
    """Reads the files of one run, and remembers what decides the decoding settings."""

    text_columns: Sequence[str] = ()
    label_column: str | None = None
    labels: bool = True
    labelled: int = 0  # questions, with an answer or without
    unanswerable: int = 0
    unlocated: int = 0
    chinese_letters: int = 0
    latin_words: int = 0

    @property
    def language(self) -> str:
        return "zh" if self.chinese_letters > self.latin_words else "en"

    def read(self, path: Path) -> Split:
        """Return one row for each question of a file."""
        # One article may hold a whole file's paragraphs. Its own fields matter only if the user names them.
        inner = None if self.text_columns else "paragraphs"
        table, noun = _flat_table(read_table(path, self._names(), inner))
        question, context = self._text_columns(table)
        column = self._answer_column(table, (question, context)) if self.labels else None
        golds = _gold_answers(table, column, context, noun) if column else None
        note_columns(path, [question, context], [column] if golds else [])
        locator, blank = Locator(), Counter[str]()

        def rows() -> Iterator[dict[str, Any]]:
            for number, record in table:
                place = f"{noun} {number}"
                if not label_text(record[context]):
                    raise InputError(f"{path}, {place}: {context!r} has no text; fill it in, or remove the question")
                asked, passage = (_text(record, name, f"{path}, {place}") for name in (question, context))
                if not asked.strip():
                    blank[next(iter(blank), place)] += 1
                self.chinese_letters += len(re.findall("[\u4e00-\u9fa5]", asked))
                self.latin_words += len(re.findall("[A-Za-z]+", asked))
                row: dict[str, Any] = {"question": asked, "context": passage}
                if golds is not None:
                    own = golds(record, place)
                    row["answers"] = [gold.text for gold in own]
                    row["start"], row["end"] = locator.span(passage, own, place)
                    self.labelled += 1
                    self.unanswerable += not own
                yield row

        split = Split(str(path), store_rows(rows()), labelled=golds is not None)
        for first, count in blank.items():
            warn(f"{path}: {count:,} questions are empty, the first in {first}; they are kept")
        locator.report(path)
        self.unlocated += locator.lost_questions
        return split

    def detect_no_answer(self) -> bool:
        """Tell whether the files that were read call for "no answer", and say so if they do."""
        if not self.unanswerable:
            return False
        found = f"{self.unanswerable:,} of {self.labelled:,} training and dev questions have no answer"
        say(f'{found}, so the model may say "no answer"; --allow_no_answer false turns that off.')
        if self.unanswerable < _RARE * self.labelled:
            warn(f"only {found}, which looks accidental; fill them in, or give --allow_no_answer true or false")
        return True

    def for_training(self, splits: Splits) -> Splits:
        """Return the splits less the training questions whose answers are nowhere in their contexts."""
        train = splits.train
        if not (self.unlocated and train.labelled):
            return splits
        pairs = zip(column_values(train.rows, "answers"), column_values(train.rows, "start"), strict=True)
        kept = [index for index, (answers, start) in enumerate(pairs) if start >= 0 or not answers]
        if not kept:
            raise InputError(
                f"{train.source}: no answer occurs in its context; check --text_columns and --label_column"
            )
        return replace(splits, train=train.subset(kept))

    def _names(self) -> list[str]:
        return [
            *QUESTIONS,
            *CONTEXTS,
            *ANSWERS,
            *STARTS,
            *self.text_columns,
            *filter(None, [self.label_column]),
        ]

    def _text_columns(self, table: Table) -> tuple[str, str]:
        remedy = "name the question's column, then the context's, with --text_columns"
        if self.text_columns:
            if len(self.text_columns) != 2:
                raise InputError(f"--text_columns needs two columns here; {remedy}")
            question, context = (table.column(name, "--text_columns") for name in self.text_columns)
            return question, context
        named = _named(table, QUESTIONS), _named(table, CONTEXTS)
        if named[0] and named[1]:
            return named[0], named[1]
        if len(table.columns) == 1:
            raise InputError(
                f"{table.path} has one column, but each question needs its context; "
                "write a question, a tab and the context on each line, or give SQuAD's JSON"
            )
        if table.has_header or len(table.columns) > 2:
            raise InputError(
                f"{table.path}: cannot tell the question and the context among the columns "
                f"{', '.join(table.columns)}; {remedy}, and the answer's with --label_column"
            )
        lengths = {name: sum(len(str(cell)) for cell in cells) for name, cells in table.first_values().items()}
        question, context = sorted(table.columns, key=lengths.__getitem__)
        if question != table.columns[0]:
            warn(f"{table.path}: the longer first column was taken for the context; if it is not, {remedy}")
        return question, context

    def _answer_column(self, table: Table, texts: Sequence[str]) -> str | None:
        if self.label_column:
            return table.column(self.label_column, "--label_column")
        answer = _named(table, ANSWERS)
        others = [name for name in table.columns if name not in texts and column_key(name) not in ("id", "title")]
        if answer is None and others:
            warn(
                f"{table.path}: no answers were found among {', '.join(others)}, so it is read as "
                "unlabelled; --label_column names their column"
            )
        return answer


def with_few_empty_windows(splits: Splits, most: int, seed: int = 0) -> Splits:
    """Return the splits with that limit on the training questions. The others are scored on all their windows."""
    train = splits.train
    if not (len(train) and train.labelled):
        raise InputError("--max_empty_windows needs training questions with answers; give some, or leave it out")
    rows = store_rows({**row, "max_empty_windows": most, "window_seed": seed} for row in train.rows)
    return replace(splits, train=replace(train, rows=rows))


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a file's questions, in order."""
    return Reader(text_columns, label_column, labels).read(as_path(path))


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row of a question and its context."""
    if len(parts) != 2:
        raise InputError(f"this model reads two texts, a question and then its context, not {len(parts)}")
    return {"question": parts[0], "context": parts[1]}


def label_counts(split: Split) -> dict[str, int]:
    golds = column_values(split.rows, "answers") if split.labelled else ()
    return dict(sorted(Counter("answerable" if answers else "unanswerable" for answers in golds).items()))


def _flat_table(table: Table) -> tuple[Table, str]:
    """Return a table with a row for each question, and what its row numbers count."""
    if not any(map(table.find, _LEVELS)) or _named(table, QUESTIONS):
        return table, "row"

    def questions() -> Iterator[dict[str, Any]]:
        return (question for _, record in table for question in _questions(record, {}, table.path))

    if not (blank := {column: None for question in questions() for column in question}):
        raise InputError(f'{table.path} has no questions; each paragraph lists its own under "qas"')

    def rows() -> Iterator[tuple[int, dict[str, Any]]]:
        return (not_too_long(table.path, number, blank | one) for number, one in enumerate(questions(), 1))

    return Table(table.path, tuple(blank), rows, typed=table.typed), "question"


def _questions(node: Any, outer: Mapping[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    """Yield the questions under an article or a paragraph, each with the fields of what holds it."""
    if not isinstance(node, dict):
        raise InputError(f"{path}: found {str(node)[:40]!r} where SQuAD's layout has an object; fix it there")
    fields = {str(name).strip().lower(): value for name, value in node.items() if value is not None}
    levels = [fields.pop(level) for level in _LEVELS if level in fields]
    if not levels:
        yield {**outer, **fields}
    for level in levels:
        for inner in level if isinstance(level, list) else [level]:
            yield from _questions(inner, {**outer, **fields}, path)


def _named(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _text(record: Mapping[str, Any], column: str, place: str) -> str:
    if record[column] is None or isinstance(record[column], list | dict):
        raise InputError(f"{place}: {column!r} is not a text; give it one, or remove the question")
    return str(record[column])


def _gold_answers(table: Table, column: str, context: str, noun: str) -> Callable[[Row, str], list[Gold]] | None:
    """Return what gives the answers of a record at a place, or None if the column only holds a place for them."""
    start, impossible = _named(table, STARTS) or "", table.find("is_impossible") or ""

    def is_impossible(record: Row) -> bool:
        return label_text(record.get(impossible)).lower() in ("true", "1", "yes")

    def parsed(record: Row, place: str) -> list[Gold]:
        try:
            return parse_cell(record[column], record.get(start), str(record[context]), table.typed)
        except ValueError as error:
            raise InputError(f'{table.path}, {place}: {error}; give its "text" and "answer_start"') from None
        except RecursionError:
            raise InputError(f"{table.path}, {place}: the answers are nested too deep; flatten them") from None

    def golds(record: Row, place: str) -> list[Gold]:
        if is_impossible(record):
            return []
        if record[column] is None and column_key(column) == "answers":  # such a list says "none" by being empty
            raise InputError(f"{table.path}, {place}: {column!r} is missing; give [] where there is no answer")
        return parsed(record, place)

    if any(is_impossible(record) or parsed(record, f"{noun} {number}") for number, record in table):
        return golds
    say(f"{table.path}: no question has an answer, so it is read as unlabelled")
    return None
