import csv
import io
import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from compression_core.data.tables import read_table
from compression_core.errors import InputError

ROWS = [{"text": 'Good, and "new"', "label": "1"}, {"text": "dull", "label": "0"}]
BODY = '"Good, and ""new""",1\ndull,0\n'


def table(folder, name, text):
    path = folder / name
    path.write_text(text, encoding="utf-8")
    return read_table(path)


def cells(table):
    return [list(row.values()) for _, row in table]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "text,label\n" + BODY),
        ("a.txt", "text,label\n" + BODY),
        ("a.csv", "Reviews of May,\n,\ntext,label\n" + BODY + ",\n \n"),
        ("a.csv", "Title,Reviews\nExported,today\n\ntext,label\n" + BODY),
        ("a.csv", "```csv\ntext,label\n" + BODY + "```\n"),
        ("a.csv", 'sep=;\ntext;label;\n"Good, and ""new""";1;\ndull;0;\n'),
        ("a.csv", 'label, text\n1, "Good, and ""new"""\n0,dull\n'),
        ("a.csv", 'text\tlabel\nGood, and "new"\t1\n\ndull\t0'),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
        ("a.json", "\n\n".join(map(json.dumps, ROWS))),
        ("a.txt", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps({"columns": ["text", "label"], "data": [list(row.values()) for row in ROWS]})),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, name, text):
    assert [row for _, row in table(tmp_path, name, text)] == ROWS


def test_rows_are_numbered_by_the_line_on_which_they_start(tmp_path):
    read = table(tmp_path, "a.csv", 'text,label\n"two\nlines",1\n\nlast,0\n')
    assert [(number, row["text"]) for number, row in read] == [(2, "two\nlines"), (5, "last")]


def test_bare_quotes_do_not_swallow_rows(tmp_path):
    read = table(tmp_path, "a.tsv", 'text\tlabel\n"opens\t1\nbetween\t0\ncloses"\t1\n"whole"\t0\n')
    assert [row[0] for row in cells(read)] == ['"opens', "between", 'closes"', '"whole"']


def test_quotes_that_may_have_joined_rows_of_a_csv_file_are_announced(tmp_path, capsys):
    assert cells(table(tmp_path, "a.csv", 'text,label\n"opens,1\ncloses",0\n')) == [["opens,1\ncloses", "0"]]
    assert "join 2 lines into 1" in capsys.readouterr().err


def test_a_bare_quote_among_quoted_rows(tmp_path):
    read = table(tmp_path, "a.csv", 'text,label\n"a, b",1\n"Up" is fun,1\n"c, d",0\n')
    assert [row[0] for row in cells(read)] == ["a, b", '"Up" is fun', "c, d"]


@pytest.mark.parametrize(
    "text",
    [
        "what time is it\tquestion\nshut the door\torder\nopen it\torder\nwho is there\tquestion\n",
        "shut the door\torder\nwho\tquestion\nopen it\torder\nsit\torder\n",
        "fine\tNaN\ndull\t0\ngood\t1\nbad\t0\n",
    ],
)
def test_data_is_not_taken_for_a_header(tmp_path, text):
    read = table(tmp_path, "a.tsv", text)
    assert (read.has_header, read.columns, len(cells(read))) == (False, ("1", "2"), 4)


def test_an_unfamiliar_header_is_announced(tmp_path, capsys):
    read = table(tmp_path, "a.csv", "Avis;Note\ntrès bien;4,5\nnul, hélas;1,0\n")
    assert (read.columns, cells(read)) == (("Avis", "Note"), [["très bien", "4,5"], ["nul, hélas", "1,0"]])
    assert "taken for column names" in capsys.readouterr().err


def test_a_title_above_a_table_without_a_header_is_announced(tmp_path, capsys):
    assert len(cells(table(tmp_path, "a.tsv", "Reviews\t\n\t\ngood\t1\nbad\t0\n"))) == 2
    assert "passed over a row" in capsys.readouterr().err


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, yes", "No, thanks", "Good, I think"],
        ["Question, answer me", "just one", "and another"],
        ['"Quoted"', "[laughs] fine", "{not json}"],
    ],
)
def test_plain_text_is_kept_as_it_is(tmp_path, lines):
    assert cells(table(tmp_path, "a.txt", "\n".join(lines))) == [[line] for line in lines]


def test_json_keeps_nested_values_and_late_keys(tmp_path):
    read = table(tmp_path, "a.jsonl", '{"a": {"b": [1]}}\n{"a": [], "c": 2}\n')
    assert list(read) == [(1, {"a": {"b": [1]}, "c": None}), (2, {"a": [], "c": 2})]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,label\nfine,1\nwell, fine,1\n", "row 3: 3 comma-separated"),
        ("a.tsv", "text\tlabel\nfine\t1\nalone\n", "row 3: 1 tab-separated"),
        ("a.tsv", "no label here\nfine\t1\ndull\t0\ngood\t1\n", "row 1: 1 tab-separated"),
        ("a.csv", "text,label\nfine,1\ntext,label\n", "row 3: the header again"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', "row 2: not valid JSON"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", "[1, 2]", "row 1: 1 is not a row"),
        ("a.json", "[]", "no rows"),
        ("a.parquet", "PAR1 cut short", "not a whole Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_name_their_place(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        list(table(tmp_path, name, text))


def test_columns_by_name_or_number(tmp_path):
    read = table(tmp_path, "a.csv", "Review Text,LABEL\nfine,1\n")
    assert [read.column(name, "--x") for name in ("review_text", "2")] == ["Review Text", "LABEL"]
    with pytest.raises(InputError, match=r"did you mean LABEL.*--x"):
        read.column("lable", "--x")


def test_a_repeated_column_name_is_not_chosen_from(tmp_path):
    with pytest.raises(InputError, match="have one name"):
        table(tmp_path, "a.csv", "text,label,label\nfine,1,0\n").find("label")


def test_parquet_keeps_class_names(tmp_path):
    import datasets

    label = datasets.ClassLabel(names=["b", "a"])
    features = datasets.Features(label=label, tags=datasets.Sequence(label), text=datasets.Value("string"))
    row = {"label": 1, "tags": [0, 1], "text": "x"}
    datasets.Dataset.from_list([row], features).to_parquet(tmp_path / "a.parquet")
    read = read_table(tmp_path / "a.parquet")
    assert list(read) == [(1, row)]
    assert read.class_names == {"label": ("b", "a"), "tags": ("b", "a")}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab,;|\t" é\n', max_size=12).map("x{}y".format), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator, quoting):
    # With tabs, lines that each pass as a row are read as rows with bare quotes.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in texts))
    rows = [[text, str(number % 2)] for number, text in enumerate(texts)]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting).writerows([["text", "label"], *rows])
    assert cells(table(tmp_path_factory.mktemp("csv"), "a.csv", buffer.getvalue())) == rows


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*'a1,;\t"\n\n{}[]: ', "text", "label", "```"]), max_size=30).map("".join),
    st.sampled_from(["a.csv", "a.txt", "a.json"]),
)
def test_any_text_gives_whole_rows_or_a_message(tmp_path_factory, text, name):
    try:
        read = table(tmp_path_factory.mktemp("any"), name, text)
        assert all(tuple(row) == read.columns for _, row in read)
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("0.1", 0.1),
        ("Infinity", float("inf")),
        ("1" * 30, int("1" * 30)),
        ('"a\tb"', "a\tb"),
        (r'"\ud83d\ude00 \ud83d cut"', "😀 \ud83d cut"),
        (r'"\ude00"', "\ude00"),
    ],
    ids=ascii,
)
def test_an_array_gives_the_values_that_python_wrote(tmp_path, written, value):
    assert cells(table(tmp_path, "a.json", f'[{{"a": 1}},\n{{"a": {written}}}]')) == [[1], [value]]


def test_a_fault_in_a_document_names_its_line(tmp_path):
    with pytest.raises(InputError, match="row 3: not valid JSON"):
        table(tmp_path, "a.json", '{"data": [\n{"a": 1},\n{"a" 2}]}')
