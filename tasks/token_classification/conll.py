"""Files with one word a line: CoNLL columns, and the same saved from a spreadsheet."""

from __future__ import annotations

import csv
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from compression_core.data.chunks import looks_like_tag
from compression_core.data.labels import NO_LABEL
from compression_core.data.taken_columns import note_columns
from compression_core.data.text import read_lines
from compression_core.data.words import text_row, words_row
from compression_core.errors import InputError
from compression_core.terminal import say, warn

from .sentence import TAG_COLUMNS, WORD_COLUMNS, Request, Sentence

MAX_WORDS = 500_000

_SAMPLE = 2000  # lines that decide the layout
# Between tabs a quote is text, except as a spreadsheet writes it: around a quote, a comma or the last field.
_QUOTED_TSV = re.compile(r'(?:^|\t)(?:""""|"[^"\t]*,[^"\t]*")\t|\t"[^"\t]+"$')
_SENTENCE_COLUMN = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)?")


@dataclass(frozen=True)
class _Layout:
    separator: str  # a space stands for tabs or spaces
    width: int
    word: int = 0
    tag: int | None = None
    sentence: int | None = None  # a column that changes where a sentence starts
    skip: int = 0  # lines up to and including the header


def read_conll(request: Request) -> Iterator[Sentence] | None:
    """Return the file's sentences, or None if it does not have one word a line."""
    sample = list(islice(read_lines(request.path), _SAMPLE))
    for separator in ",;\t" if request.path.suffix.lower() == ".csv" else " ,;":
        if layout := _columns(request, sample, separator):
            return _sentences(request, layout)
    filled = [line for line in sample if line.strip()]
    if request.tag_column or not _has_breaks(sample) or any(len(line.split()) > 1 for line in filled):
        return None
    # Words without tags, unless these are Chinese sentences, which have no spaces either.
    are_words = statistics.median(len(text_row(line)["starts"]) for line in filled) <= 2
    return _sentences(request, _Layout(" ", width=1)) if are_words else None


def _fields(line: str, separator: str) -> list[str]:
    if separator == " " and "\t" not in line:
        return [field for field in line.split(" ") if field] if line.strip() else []
    separator = separator.replace(" ", "\t")
    fields = line.split(separator)
    if '"' in line and (separator != "\t" or _QUOTED_TSV.search(line)):
        with suppress(csv.Error):  # a bare quote is a word
            fields = next(csv.reader([line], delimiter=separator, strict=True))
    while fields and not fields[-1].strip():
        fields.pop()
    return [field.strip() or field for field in fields]  # a space may be a word, in Chinese


def _has_breaks(lines: Sequence[str]) -> bool:
    return any(not line.strip(" \t,;") for line in "\n".join(lines).strip().split("\n")[1:])


def _columns(request: Request, lines: Sequence[str], separator: str) -> _Layout | None:
    """Return the layout in which `separator` parts each line into a word and its tags, if there is one."""
    rows = [_fields(line, separator) for line in lines]
    skip = next((number for number, row in enumerate(rows[:6], 1) if _is_header(request, row)), 0)
    header = [name.lower() for name in rows[skip - 1]] if skip else []
    rows = [row for row in rows[skip:] if row and row[0] not in ("#", "-DOCSTART-")]
    if not rows:
        return None
    width = len(header) or max(Counter(map(len, rows)).items(), key=lambda pair: pair[::-1])[0]
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    if width < 2 or not columns or len(columns[0]) < len(rows) / 2:
        return None

    tagged = [index for index, cells in enumerate(columns) if _share([*map(looks_like_tag, _given(cells))]) > 0.5]
    if not tagged:
        known = (_share([cell.lower() in request.known for cell in _given(cells)]) for cells in columns)
        tagged = [index for index, share in enumerate(known) if share > 0.9]
    # Bare tags, such as numbers or parts of speech, show only in the file's shape.
    regular = _has_breaks(lines) and len(columns[0]) > 0.9 * len(rows)
    repeats = len(set(columns[-1])) < len(columns[-1]) or all(cell.lstrip("-").isdigit() for cell in columns[-1])
    if not (tagged or (regular and repeats)):
        return None

    tag = chosen_column(request, "--label_column", request.tag_column, header, width)
    if tag is None:
        tag = _tag_column(request, header, columns, tagged)
    word = chosen_column(request, "--text_columns", request.word_column, header, width)
    if word is None:
        named = [header.index(name) for name in WORD_COLUMNS if name in header]
        others = [index for index in range(width) if index != tag]
        unnumbered = [index for index in others if _share(list(map(str.isdigit, columns[index]))) < 0.9]
        word = (named or unnumbered or others)[0]
    if _share([" " in cell.strip() for cell in columns[word]]) > 0.3:
        return None  # a whole sentence a line
    if not any(columns[word]):
        raise InputError(f"{request.path}: column {word + 1} is empty; name the words' with --text_columns")
    ids = (index for index, name in enumerate(header) if index != word and _SENTENCE_COLUMN.fullmatch(name))
    if any(line.strip(" \t,;") for line in lines[: max(skip - 1, 0)]):
        warn(f"{request.path}: the header is row {skip}; what is above it is not read")
    names = header or [str(index + 1) for index in range(width)]
    note_columns(request.path, [names[word]], [] if tag is None else [names[tag]])
    return _Layout(separator, width, word, tag, next(ids, None), skip)


def _is_header(request: Request, row: Sequence[str]) -> bool:
    names = {name.lower() for name in row}
    words, tags = (request.word_column or "").lower(), (request.tag_column or "").lower()
    asked = {name for name in (words, tags) if name and not name.isdigit()}
    usual = names.intersection(WORD_COLUMNS) and names.intersection(TAG_COLUMNS)
    return bool(usual or names & asked) and not any(map(looks_like_tag, row))


def chosen_column(request: Request, option: str, name: str | None, header: list[str], width: int) -> int | None:
    """Return the index of the column that `option` names, or numbers from 1."""
    if name is None:
        return None
    if name.lower() in header:
        return header.index(name.lower())
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    names = f", or one of {', '.join(header)}" if header else ""
    raise InputError(f"{request.path} has no column {name!r}; give {option} a number from 1 to {width}{names}")


def _tag_column(request: Request, header: list[str], columns: Sequence[Sequence[str]], tagged: list[int]) -> int | None:
    if named := [header.index(name) for name in TAG_COLUMNS if name in header]:
        return named[0]
    if not tagged and len(columns) > 2 and request.labels:
        raise InputError(
            f"{request.path}: none of its {len(columns)} columns holds tags such as B-PER; "
            "give the number of the tag column with --label_column"
        )
    # CoNLL-2003 has phrases, then entities. Of several, the model's own labels pick one; or else the last.
    fitting = [index for index in tagged if request.known & {cell.lower() for cell in columns[index]} - {"o"}]
    tag = (fitting or tagged or [len(columns) - 1])[-1]
    if len(fitting or tagged) > 1 and request.labels:
        say(f"{request.path}: reading the tags in column {tag + 1}; --label_column chooses another")
    return tag


def _sentences(request: Request, layout: _Layout) -> Iterator[Sentence]:
    for block in _blocks(request, layout):
        row = words_row([fields[layout.word] for fields in block.values()])
        if layout.tag is None or not request.labels:
            yield Sentence(row)
        else:
            yield Sentence(row, [fields[layout.tag] for fields in block.values()], list(block))


def _blocks(request: Request, layout: _Layout) -> Iterator[dict[int, list[str]]]:
    """Yield the fields of each sentence's lines, by row number."""
    block: dict[int, list[str]] = {}
    current = None
    for number, line in enumerate(islice(read_lines(request.path), layout.skip, None), layout.skip + 1):
        fields = _fields(line, layout.separator)
        if line.startswith(" ") and len(fields) == layout.width - 1 > 0:
            fields.insert(0, " ")  # the word is itself a space
        if not any(fields[: max(layout.word, layout.tag or 0) + 1]) or fields[0] == "-DOCSTART-":
            if block:
                yield block
            block = {}
        elif block or not _is_comment(line, fields, layout):
            if len(fields) != layout.width:
                raise InputError(
                    f"{request.path}, row {number}: {line.strip()[:60]!r} has {len(fields)} columns where "
                    f"the other rows have {layout.width}; give each row one word and its tag"
                )
            if layout.sentence is not None and fields[layout.sentence] not in ("", current):
                if block:
                    yield block
                block, current = {}, fields[layout.sentence]
            block[number] = fields
            if len(block) > MAX_WORDS:
                raise InputError(
                    f"{request.path}, row {min(block)}: a sentence of over {MAX_WORDS:,} words; "
                    "put a blank line between sentences"
                )
    if block:
        yield block


def _is_comment(line: str, fields: Sequence[str], layout: _Layout) -> bool:
    """Return whether a line above a sentence is a comment, and not the word `#` with its tag."""
    if not line.startswith(("# ", "#\t")):
        return False
    if len(fields) != layout.width:
        return True
    return layout.width > 2 and not any(map(looks_like_tag, fields))


def _given(cells: Sequence[str]) -> Sequence[str]:
    """Return the cells that do not say "no label", unless all do."""
    return [cell for cell in cells if cell not in NO_LABEL] or cells


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / len(flags)
