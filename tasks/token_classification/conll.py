"""Files with a word a line: CoNLL columns, the same saved from a spreadsheet, and CoNLL-U."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median

from compression_core.data.chunks import looks_like_tag
from compression_core.data.labels import NO_LABEL
from compression_core.data.taken_columns import note_columns
from compression_core.data.text import read_lines
from compression_core.data.words import text_row, words_row
from compression_core.errors import InputError
from compression_core.terminal import say, warn

from .records import TAG_COLUMNS, UNTAGGED, WORD_COLUMNS, DataFile, Sentences

MAX_WORDS = 500_000
CONLLU_COLUMNS = "id form lemma upos xpos feats head deprel deps misc"

_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")  # a word's, or a multiword token's range, or an empty node's
_SENTENCE_COLUMN = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)?")
# Between tabs a quote is text, except as a spreadsheet writes it: around a quote, a comma or the last field.
_QUOTED_TSV = re.compile(r'(?:^|\t)(?:""""|"[^"\t]*,[^"\t]*")\t|\t"[^"\t]+"$')


@dataclass(frozen=True)
class _Layout:
    names: Sequence[str]  # of the columns, or their numbers from 1
    word: int = 0
    tag: int | None = None
    separator: str = " "  # a space stands for tabs or spaces
    skip: int = 0  # the lines up to and including the header
    is_conllu: bool = False


def read_conll(file: DataFile) -> Sentences | None:
    """Return a file's sentences, or None if its first lines do not have a word each."""
    lines = list(islice(read_lines(file.path), 2000))
    separators = ",;\t" if file.path.suffix.lower() == ".csv" else " ,;"
    layouts = (_column_layout(file, lines, separator) for separator in separators)
    if layout := _conllu_layout(file, lines) or next(filter(None, layouts), None):
        note_columns(file.path, [layout.names[layout.word]], [] if layout.tag is None else [layout.names[layout.tag]])
        return _sentences(file, layout)
    filled = list(filter(str.strip, lines))
    if file.tag_column or not _has_breaks(lines) or any(len(line.split()) > 1 for line in filled):
        return None
    # Words without tags, unless these are Chinese sentences, which have no spaces either.
    return _sentences(file, _Layout(["1"])) if median(len(text_row(line)["starts"]) for line in filled) <= 2 else None


def _conllu_layout(file: DataFile, lines: Sequence[str]) -> _Layout | None:
    declared = re.match(r"\s*# global\.columns =(.*)", "\n".join(lines))  # CoNLL-U Plus
    names = (declared[1] if declared else CONLLU_COLUMNS).lower().split()
    rows = [fields for line in lines if not line.startswith("#") and (fields := _fields(line, " "))]
    if not (rows and len(rows[0]) == len(names) and _CONLLU_ID.fullmatch(rows[0][0]) and "form" in names):
        return None
    columns = dict(zip(names, zip(*(row for row in rows if len(row) == len(names)), strict=True), strict=True))
    fits = (lambda cell: cell.lower() in file.model_tags) if file.model_tags else looks_like_tag
    later = [name for name in names[names.index("form") + 1 :] if name != "lemma"]
    tags = file.tag_column or next((name for name in later if fmean(map(fits, columns[name])) > 0.5), "upos")
    word = _index(file, "--text_columns", file.word_column or "form", names)
    return _Layout(
        names, word, _index(file, "--label_column", tags, names) if file.reads_tags else None, is_conllu=True
    )


def _column_layout(file: DataFile, lines: Sequence[str], separator: str) -> _Layout | None:
    """Return the layout in which `separator` parts each line into a word and its tags, if there is one."""
    rows = [_fields(line, separator) for line in lines]
    skip = next((number for number, row in enumerate(rows[:6], 1) if _is_header(file, row)), 0)
    header = [name.lower() for name in rows[skip - 1]] if skip else []
    rows = [row for row in rows[skip:] if row and row[0] not in ("#", "-DOCSTART-")]
    widths = Counter(map(len, rows))
    width = len(header) or max(widths, key=lambda width: (widths[width], width), default=0)
    if width < 2 or widths[width] < max(len(rows) / 2, 1):
        return None
    names = header or [str(number + 1) for number in range(width)]
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))

    given = [[cell for cell in cells if cell not in NO_LABEL] or cells for cells in columns]
    tagged = [index for index in range(width) if fmean(map(looks_like_tag, given[index])) > 0.5]
    tagged = tagged or [i for i in range(width) if fmean(cell.lower() in file.model_tags for cell in given[i]) > 0.9]
    # Bare tags, such as numbers or parts of speech, show only in the file's shape.
    repeats = len(set(columns[-1])) < len(columns[-1]) or all(cell.lstrip("-").isdigit() for cell in columns[-1])
    if not (tagged or (repeats and _has_breaks(lines) and widths[width] > 0.9 * len(rows))):
        return None

    tag_name = file.tag_column or next((name for name in TAG_COLUMNS if name in header), None)
    tag = _index(file, "--label_column", tag_name, names) if tag_name else _tag_index(file, columns, tagged)
    others = [index for index in range(width) if index != tag]
    word = next((index for index in others if fmean(map(str.isdigit, columns[index])) < 0.9), others[0])
    if word_name := file.word_column or next((name for name in WORD_COLUMNS if name in header), None):
        word = _index(file, "--text_columns", word_name, names)
    if fmean(" " in cell.strip() for cell in columns[word]) > 0.3:
        return None  # a whole sentence a line
    if not any(columns[word]):
        raise InputError(f"{file.path}: column {word + 1} is empty; name the words' with --text_columns")
    if any(line.strip(" \t,;") for line in lines[: max(skip - 1, 0)]):
        warn(f"{file.path}: the header is row {skip}; what is above it is not read")
    return _Layout(names, word, tag, separator, skip)


def _tag_index(file: DataFile, columns: Sequence[Sequence[str]], tagged: Sequence[int]) -> int:
    """Return the last of the `tagged` columns that has the model's labels, or else the last, as in CoNLL-2003."""
    if not tagged and len(columns) > 2 and file.reads_tags:
        raise InputError(
            f"{file.path}: none of its {len(columns)} columns holds tags such as B-PER; "
            "give the number of the tag column with --label_column"
        )
    fitting = [index for index in tagged if (set(map(str.lower, columns[index])) - {"o"}) & set(file.model_tags)]
    choices = fitting or tagged or [len(columns) - 1]
    if len(choices) > 1 and file.reads_tags:
        say(f"{file.path}: reading the tags in column {choices[-1] + 1}; --label_column chooses another")
    return choices[-1]


def _index(file: DataFile, option: str, wanted: str, names: list[str]) -> int:
    """Return the index of the column that `option` names, or numbers from 1."""
    if wanted.lower() in names:
        return names.index(wanted.lower())
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    choices = "" if names[0] == "1" else f", or one of {', '.join(names)}"
    raise InputError(f"{file.path} has no column {wanted!r}; give {option} a number from 1 to {len(names)}{choices}")


def _is_header(file: DataFile, row: Sequence[str]) -> bool:
    names = {name.lower() for name in row}
    asked = {name.lower() for name in (file.word_column, file.tag_column) if name and not name.isdigit()}
    usual = names.intersection(WORD_COLUMNS) and names.intersection(TAG_COLUMNS)
    return bool(usual or names & asked) and not any(map(looks_like_tag, row))


def _has_breaks(lines: Sequence[str]) -> bool:
    return any(not line.strip(" \t,;") for line in "\n".join(lines).strip().split("\n")[1:])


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


def _sentences(file: DataFile, layout: _Layout) -> Sentences:
    for block in filter(None, _blocks(file, layout)):
        row = words_row([fields[layout.word] for fields in block.values()])
        if layout.tag is not None and file.reads_tags:
            row["tags"] = [fields[layout.tag] for fields in block.values()]
            if layout.is_conllu and layout.names[layout.tag] != "feats":  # a word may really have no features
                row["tags"] = [UNTAGGED if tag == "_" else tag for tag in row["tags"]]
        yield row, list(block)


def _blocks(file: DataFile, layout: _Layout) -> Iterator[dict[int, list[str]]]:
    """Yield the fields of each sentence's lines, by row number. Some blocks are empty."""
    width, current_id = len(layout.names), None
    ids = [i for i, name in enumerate(layout.names) if i != layout.word and _SENTENCE_COLUMN.fullmatch(name)]
    block: dict[int, list[str]] = {}
    for number, line in islice(enumerate(read_lines(file.path), 1), layout.skip, None):
        fields = _fields(line, layout.separator)
        if line.startswith(" ") and len(fields) == width - 1 > 0:
            fields.insert(0, " ")  # the word is itself a space
        if not any(fields[: max(layout.word, layout.tag or 0) + 1]) or fields[0] == "-DOCSTART-":
            yield block
            block = {}
            continue
        if layout.is_conllu and re.fullmatch(r"#.*|\d+[-.]\d+", fields[0]):  # a comment, or not a word
            continue
        could_be_word = len(fields) == width and (width <= 2 or any(map(looks_like_tag, fields)))
        if not block and line.startswith(("# ", "#\t")) and not could_be_word:
            continue
        if len(fields) != width or (layout.is_conllu and not fields[0].isdecimal()):
            remedy = "start with the word's number, and write _ in an empty column"
            raise InputError(
                f"{file.path}, row {number}: {line.strip()[:60]!r} has {len(fields)} columns where the other rows "
                f"have {width}; {remedy if layout.is_conllu else 'give each row one word and its tag'}"
            )
        if layout.is_conllu and block and fields[0] == "1":
            raise InputError(f"{file.path}, row {number}: put a blank line between sentences")
        if ids and fields[ids[0]] not in ("", current_id):
            yield block
            block, current_id = {}, fields[ids[0]]
        block[number] = fields
        if len(block) > MAX_WORDS:
            raise InputError(
                f"{file.path}, row {min(block)}: a sentence of over {MAX_WORDS:,} words; "
                "put a blank line between sentences"
            )
    yield block
