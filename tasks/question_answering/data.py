"""Questions and their contexts from SQuAD's nested JSON, or from any flat table.

A row has a `question`, a `context` and, if the file has them, the gold `answers` with the character offsets `start`
and `end` of the one to train on, or -1. A training row may also have `max_empty_windows` and a `window_seed`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import as_path
from compression_core.data.headers import column_key
from compression_core.data.labels import label_text
from compression_core.data.splits import locate_files, read_splits
from compression_core.data.store import column_values, each_row, store_rows
from compression_core.data.tables import NumberedRows, Table, not_too_long, read_table
from compression_core.data.taken_columns import note_columns
from compression_core.errors import InputError
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say, warn

from .answers import Gold, find_span, parse_cell

QUESTIONS = ("question", "query", "query_text", "question_text")
CONTEXTS = ("context", "passage", "paragraph", "context_text", "document", "text")
ANSWERS = ("answers", "answer", "answer_text", "answers_text")
STARTS = ("answer_start", "answers_answer_start", "answer_starts", "start", "start_position")
SQUAD_LEVELS = ("data", "paragraphs", "qas")


def read_data(options: Any) -> tuple[Splits, dict[str, Any]]:
    """Return a run's splits, and the settings that the training and dev files decide where no option does."""
    files = locate_files(options)
    read = cache(partial(read_split, settings={}, text_columns=options.text_columns, label_column=options.label_column))
    splits = read_splits(options, files, read)
    deciding, no_answer = [*map(read, files.deciding)], options.allow_no_answer
    counts = label_counts(*deciding)
    if no_answer is None and (no_answer := "unanswerable" in counts):
        found = f"{counts['unanswerable']:,} of {counts.total():,} training and dev questions have no answer"
        say(f'{found}, so the model may say "no answer"; --allow_no_answer false turns that off.')
        if counts["unanswerable"] < 0.02 * counts.total():
            warn(f"only {found}, which looks accidental; fill them in, or give --allow_no_answer true or false")
    if options.null_score_diff_threshold and not no_answer:
        raise InputError("--null_score_diff_threshold has no effect here; add --allow_no_answer true")
    if not no_answer and (unanswerable := label_counts(*map(read, files.paths))["unanswerable"]):
        warn(f"{unanswerable:,} questions have no answer, and will score 0 without --allow_no_answer")
    settings = {"allow_no_answer": no_answer, "language": options.language or _language(deciding)}
    return replace(splits, train=_for_training(splits.train, options)), settings


def read_split(
    path: str | Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a file's questions, in order."""
    names = (*QUESTIONS, *CONTEXTS, *ANSWERS, *STARTS, *text_columns, *filter(None, [label_column]))
    # One article may hold a whole file's paragraphs. Its own fields matter only if the user names them.
    table, noun = read_table(as_path(path), names, None if text_columns else "paragraphs"), "row"
    if _named(table, SQUAD_LEVELS) and not _named(table, QUESTIONS):
        table, noun = _flattened(table), "question"
    question, context = _text_columns(table, text_columns)
    answer = _answer_column(table, label_column, (question, context)) if labels else None
    golds = _gold_reader(table, answer or "", context)
    if answer and all(golds(record, f"{path}, {noun} {number}") == [] for number, record in table):
        say(f"{path}: no question has an answer, so it is read as unlabelled")
        answer = None
    note_columns(table.path, [question, context], [answer])
    faults = defaultdict(list)  # the number of each question that has one

    def rows() -> Iterator[dict[str, Any]]:
        for number, record in table:
            where = f"{path}, {noun} {number}"
            if not label_text(record[context]):
                raise InputError(f"{where}: {context!r} has no text; fill it in, or remove the question")
            row: dict[str, Any] = {"question": _text(record, question, where), "context": _text(record, context, where)}
            if not row["question"].strip():
                faults["empty"].append(number)
            if answer:
                own = golds(record, where)
                if own == [] and record[answer] is None and column_key(answer) == "answers":
                    raise InputError(f"{where}: {answer!r} is missing; give [] where there is no answer")
                (start, end), misplaced = find_span(own or [], row["context"])
                row |= {"answers": [gold.text for gold in own or []], "start": start, "end": end}
                for fault in misplaced:
                    faults[fault].append(number)
            yield row

    split = Split(str(path), store_rows(rows()), labelled=bool(answer))
    if blank := faults["empty"]:
        warn(f"{path}: {len(blank):,} questions are empty, the first in {noun} {blank[0]}; they are kept")
    if wrong := faults["relocated"] + faults["absent"]:
        warn(
            f"{path}: {len(wrong):,} answers are not at their offsets, the first in {noun} {min(wrong)}: "
            f"{len(faults['relocated']):,} relocated, {len(faults['absent']):,} nowhere in the context. "
            f"Training skips the {len(split) - len(_trainable(split)):,} questions left without one; scores count all"
        )
    return split


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    """Return the row of a question and its context."""
    if len(parts) != 2:
        raise InputError(f"this model reads two texts, a question and then its context, not {len(parts)}")
    return {"question": parts[0], "context": parts[1]}


def label_counts(*splits: Split) -> Counter[str]:
    """Return how many questions are answerable, and how many unanswerable."""
    golds = (answers for split in splits if split.labelled for answers in column_values(split.rows, "answers"))
    return Counter("answerable" if answers else "unanswerable" for answers in golds)


def _language(splits: Sequence[Split]) -> str:
    questions = (text for split in splits for text in column_values(split.rows, "question"))
    lead = sum(len(re.findall("[\u4e00-\u9fa5]", text)) - len(re.findall("[A-Za-z]+", text)) for text in questions)
    return "zh" if lead > 0 else "en"


def _trainable(split: Split) -> list[int]:
    """Return the indices of the questions whose answer is in their context, or that have none."""
    pairs = zip(column_values(split.rows, "answers"), column_values(split.rows, "start"), strict=True)
    return [index for index, (answers, start) in enumerate(pairs) if start >= 0 or not answers]


def _for_training(train: Split, options: Any) -> Split:
    if train.labelled and len(kept := _trainable(train)) < len(train):
        if not kept:
            raise InputError(f"{train.source}: no answer is in its context; check --text_columns and --label_column")
        train = train.subset(kept)
    if not options.max_empty_windows:
        return train
    if not train.labelled:
        raise InputError("--max_empty_windows needs training questions with answers; give some, or leave it out")
    limit = {"max_empty_windows": options.max_empty_windows, "window_seed": options.seed}
    return replace(train, rows=store_rows(row | limit for row in each_row(train.rows)))


def _flattened(table: Table) -> Table:
    """Return SQuAD's articles or paragraphs as a table with a row for each question."""

    def questions(node: Any, outer: Row) -> Iterator[dict[str, Any]]:
        if not isinstance(node, dict):
            raise InputError(f"{table.path}: found {str(node)[:40]!r} where SQuAD's layout has an object; fix it there")
        fields = {str(name).strip().lower(): value for name, value in node.items() if value is not None}
        levels = [fields.pop(level) for level in SQUAD_LEVELS if level in fields]
        if not levels:
            yield {**outer, **fields}
        for level in levels:
            for inner in level if isinstance(level, list) else [level]:
                yield from questions(inner, {**outer, **fields})

    def rows() -> NumberedRows:
        for number, question in enumerate((one for _, record in table for one in questions(record, {})), 1):
            yield not_too_long(table.path, number, blank | question)

    if not (blank := {name: None for _, record in table for question in questions(record, {}) for name in question}):
        raise InputError(f'{table.path} has no questions; each paragraph lists its own under "qas"')
    return Table(table.path, tuple(blank), rows, typed=table.typed)


def _text_columns(table: Table, asked: Sequence[str]) -> Sequence[str]:
    """Return the question's column and the context's."""
    remedy = "name the question's column, then the context's, with --text_columns"
    if asked and len(asked) != 2:
        raise InputError(f"--text_columns needs two columns here; {remedy}")
    if asked:
        return [table.column(name, "--text_columns") for name in asked]
    if (question := _named(table, QUESTIONS)) and (context := _named(table, CONTEXTS)):
        return question, context
    if table.has_header or len(table.columns) != 2:
        raise InputError(
            f"{table.path}: cannot tell the question and the context among the columns {', '.join(table.columns)}; "
            f"{remedy}, and the answer's with --label_column. Or write a question, a tab and the context on each line"
        )
    lengths = {name: sum(len(str(cell)) for cell in cells) for name, cells in table.first_values().items()}
    columns = sorted(table.columns, key=lengths.__getitem__)
    if columns[0] != table.columns[0]:
        warn(f"{table.path}: the longer first column was taken for the context; if it is not, {remedy}")
    return columns


def _answer_column(table: Table, asked: str | None, texts: Sequence[str]) -> str | None:
    answer = table.column(asked, "--label_column") if asked else _named(table, ANSWERS)
    others = [name for name in table.columns if name not in texts and column_key(name) not in ("id", "title")]
    if answer is None and others:
        warn(
            f"{table.path}: no answers were found among {', '.join(others)}, so it is read as "
            "unlabelled; --label_column names their column"
        )
    return answer


def _gold_reader(table: Table, answer: str, context: str) -> Callable[[Row, str], list[Gold] | None]:
    """Return the function from a record and its place to its answers, or to None if it is marked as impossible."""
    start, impossible = _named(table, STARTS) or "", table.find("is_impossible") or ""

    def golds(record: Row, where: str) -> list[Gold] | None:
        if label_text(record.get(impossible)).lower() in ("true", "1", "yes"):
            return None
        try:
            return parse_cell(record[answer], record.get(start), str(record[context]), table.typed)
        except ValueError as error:
            raise InputError(f'{where}: {error}; give its "text" and "answer_start"') from None
        except RecursionError:
            raise InputError(f"{where}: the answers are nested too deep; flatten them") from None

    return golds


def _named(table: Table, names: Sequence[str]) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _text(record: Row, column: str, where: str) -> str:
    if record[column] is None or isinstance(record[column], list | dict):
        raise InputError(f"{where}: {column!r} is not a text; give it one, or remove the question")
    return str(record[column])
