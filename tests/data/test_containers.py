"""Compressed files, zip archives and workbooks."""

import bz2
import datetime
import gzip
import io
import lzma
import tarfile
import zipfile

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from compression_core.data import containers
from compression_core.data.files import find_files
from compression_core.data.tables import read_table
from compression_core.data.text import MAX_ROW_CHARACTERS, read_text
from compression_core.errors import InputError

ROWS = [{"text": "good, and new", "label": "1"}, {"text": "dull", "label": "0"}]
CSV = b'text,label\n"good, and new",1\ndull,0\n'


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_parquet():
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer := io.BytesIO())
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return buffer.getvalue()


def files(folder, name, content):
    (folder / name.split("::")[0]).write_bytes(content)
    return find_files([f"{folder}/{name}"])


def rows(folder, name, content):
    return [row for path in files(folder, name, content) for _, row in read_table(path)]


FORMATS = {
    "a.csv": CSV,
    "a.jsonl": b'{"text": "good, and new", "label": "1"}\n{"text": "dull", "label": "0"}',
    "a.parquet": as_parquet(),
    "a.xlsx": workbook(reviews=[["text", "label"], ["good, and new", 1], ["dull", 0]]),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
def test_every_format_in_every_container(tmp_path, name, suffix):
    content = FORMATS[name]
    junk = dict.fromkeys([f"__MACOSX/set/._{name}", "set/.DS_Store", "set/README.txt", "set/logo.png"], b"\0\5")
    compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(suffix)
    assert (
        rows(tmp_path, name + suffix, compress(content) if compress else zipped(junk | {f"set/{name}": content}))
        == ROWS
    )
    assert [path.name for path in tmp_path.iterdir()] == [name + suffix]


def test_an_archive_of_one_split_is_read_whole(tmp_path):
    content = zipped({"part-1.csv": "label,text\n0,last\n", "part-0.csv": CSV, "labels.txt": "bad\ngood\n"})
    assert rows(tmp_path, "a.zip", content) == [*ROWS, {"text": "last", "label": "0"}]


@pytest.mark.parametrize("other", ["set/test.csv", "set/train.jsonl", "old/train.csv"])
def test_an_archive_that_leaves_a_choice_is_chosen_from_by_name(tmp_path, other):
    content = zipped({"set/train.csv": CSV, other: "text,label\nother,1\n"})
    with pytest.raises(InputError, match=r"may not be one split.*a.zip::"):
        files(tmp_path, "a.zip", content)
    assert rows(tmp_path, "a.zip::set/tr*.csv", content) == ROWS


def test_the_files_beside_an_unpacked_one_are_found(tmp_path):
    (tmp_path / "seq.out.gz").write_bytes(gzip.compress(b"O O"))
    (packed,) = files(tmp_path, "seq.in.gz", gzip.compress(b"play jazz"))
    (member,) = files(tmp_path, "a.zip", zipped({"a/seq.in": "play jazz", "a/seq.out": "O O"}))
    for path in (packed, member):
        assert (path.name, read_text(path.with_name("seq.out"))) == ("seq.in", "O O")
        assert not path.with_name("label").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(CSV + b"a,b,c\n"), r"/a.csv.gz, row 4: 3 comma"),
        ("a.zip", zipped({"b.csv": CSV + b"a,b,c\n"}), r"/a.zip::b.csv, row 4: 3 comma"),
        ("a.txt.gz", gzip.compress(b"a\n" + b"b" * (MAX_ROW_CHARACTERS + 1)), r"/a.txt.gz, row 2: longer than"),
        ("a.csv.gz", gzip.compress(CSV)[:-9], "cannot be unpacked"),
        ("a.csv.bz2", bz2.compress(CSV)[:-9], "cannot be unpacked"),
        ("a.csv.xz", lzma.compress(CSV)[:-9], "cannot be unpacked"),
        ("a.zip", zipped({"b.csv": CSV})[:-9], "cannot be unpacked"),
        ("a.csv.gz", gzip.compress(b""), "is empty"),
        ("a.zip", zipped({"README.md": "hello"}), "no file of data"),
        ("a.zip::c.csv", zipped({"b.csv": CSV}), "holds no c.csv; choose from b.csv"),
        ("a.csv::c", CSV, "leave out ::c"),
        ("a.tar.gz", tarred(), "is a tar file"),
        ("a.gz", gzip.compress(gzip.compress(gzip.compress(gzip.compress(CSV)))), "packed over 3 times"),
        ("a.xlsx", workbook(), "is empty"),
        ("a.xlsx", zipped({"xl/workbook.xml": "<"}), "cannot be read as a workbook"),
        ("a.xlsx::c", workbook(b=[["x"]]), "no sheet 'c'; choose from Sheet, b"),
        ("a.xlsx", workbook(b=[["text", "label"], ["a\nb", 1], [], ["text", "label"]]), "a.xlsx, row 4: the header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_name_the_users_file(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        rows(tmp_path, name, content)
    assert str(caught.value).startswith(str(tmp_path))


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: zipped({"a": content})])
def test_a_small_file_does_not_fill_the_disk(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(containers, "FREE_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over"):
        files(tmp_path, "a", pack(b"a\n" * 2_000_000))


def test_a_workbooks_cells_read_as_they_show(tmp_path):
    values = [3, 2.0, 0.1 + 0.2, 12345678901234, True, "007", None, 'a "b",\nc', datetime.date(2024, 2, 1)]
    values.append(datetime.datetime(2024, 2, 1, 9, 30))
    (path,) = files(tmp_path, "a.xlsx", workbook(b=[[], ["Export"], ["text", "label"], *(["x", v] for v in values)]))
    shown = ["3", "2", "0.3", "12345678901234", "True", "007", "", 'a "b",\nc', "2024-02-01", "2024-02-01 09:30:00"]
    assert [(number, row["label"]) for number, row in read_table(path)] == list(enumerate(shown, 4))


@pytest.mark.parametrize("separator", ",;|\t")
def test_a_workbooks_single_column_is_not_split(tmp_path, separator):
    texts = [f"fine{separator} {number % 2}" for number in range(9)]
    assert rows(tmp_path, "a.xlsx", workbook(b=[[text] for text in texts])) == [{"text": text} for text in texts]


def test_one_of_several_sheets_must_be_named(tmp_path):
    content = workbook(train=[["text"], ["one"]], dev=[["text"], ["two"]])
    with pytest.raises(InputError, match=r"has the sheets train, dev.*a.xlsx::train"):
        files(tmp_path, "a.xlsx", content)
    assert rows(tmp_path, "a.xlsx::Dev", content) == [{"text": "two"}]
