"""Every task and tool on several files, some of them packed."""

import gzip
import json
import zipfile

import openpyxl
import pytest
from jobs import ROOT
from runs import tool
from slimline.tasks.intent_and_slots import compress_intent_slots
from slimline.tasks.sequence_classification import compress_seq_cls
from slimline.tasks.token_classification import compress_token_cls
from task_building import build, write

from compression_core import InputError

BEST = ROOT / "tests/stored/1/best"


def gzipped(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()))
    return path


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def new_head(script, folder, *paths, **options):
    names = tuple(map(str, paths))
    return build(script, folder, train_file=names, dev_file=names[0], max_seq_length=32, **options)


def test_a_new_classifier_has_the_labels_of_all_the_files(tmp_path):
    first = gzipped(tmp_path / "a.csv.gz", "text,label\na good film,joy\nit was dull,anger\n")
    second = workbook(tmp_path / "b.xlsx", [["Label", "Sentence"], ["fear", "a dark film"]])
    task = new_head(compress_seq_cls, tmp_path, first, second)
    assert [task.head.labels[row["label"]] for row in task.splits.train.take()] == ["joy", "anger", "fear"]
    assert task.splits.train.source == f"{first} and {second}"


def test_each_file_has_its_own_columns_of_flags(tmp_path):
    first = write(tmp_path / "a.csv", "text,joy,anger\na good film,1,0\nit was dull,0,1\n")
    second = write(tmp_path / "b.csv", "text,fear,anger,joy\na dark film,1,1,0\nit was fine,0,0,1\n")
    task = new_head(compress_seq_cls, tmp_path, first, second, problem_type="multi_label_classification")
    assert task.label_counts(task.splits.train) == {"anger": 2, "fear": 1, "joy": 2}


def test_an_archives_label_list_names_its_numbers(tmp_path, capsys):
    archive = zipped(tmp_path / "a.zip", {"set/rows.txt": "tom 1\nsaw 0\n\nada 1\n", "set/labels.txt": "O\nB-PER\n"})
    assert new_head(compress_token_cls, tmp_path, archive).splits.train.take()[0]["tags"] == ["B-PER", "O"]
    assert f"named by {archive}::set/labels.txt" in capsys.readouterr().out


def test_a_new_tagger_has_the_tags_of_all_the_files(tmp_path):
    first = gzipped(tmp_path / "a.conll.gz", "tom B-PER\nsaw O\n")
    second = workbook(tmp_path / "b.xlsx", [["tag", "word"], ["B-LOC", "oslo"], ["O", ","], [], ["O", 7]])
    task = new_head(compress_token_cls, tmp_path, first, second)
    assert [(row["text"], row["tags"]) for row in task.splits.train.take()] == [
        ("tom saw", ["B-PER", "O"]),
        ("oslo ,", ["B-LOC", "O"]),
        ("7", ["O"]),
    ]


def test_intents_come_from_folders_archives_and_compressed_files(tmp_path):
    def parallel(intent):
        return {"seq.in": "play jazz\n", "seq.out": "O B-genre\n", "label": intent}

    for name, text in parallel("Play").items():
        write(tmp_path / "part-1" / name, text)
    for name, text in parallel("Stop").items():
        gzipped(tmp_path / "packed" / f"{name}.gz", text)
    paths = tmp_path / "part-*", tmp_path / "packed/seq.in.gz", zipped(tmp_path / "a.zip", parallel("Find"))
    task = new_head(compress_intent_slots, tmp_path, *paths)
    assert [row["intent"] for row in task.splits.train.take()] == ["Play", "Stop", "Find"]


def test_an_unknown_label_names_its_own_file_and_row(tmp_path):
    write(tmp_path / "a.csv", "text,label\na good film,positive\n")
    gzipped(tmp_path / "b.csv.gz", "label,text\nnegative,it was dull\npostive,a fine cast\n")
    head = "SequenceClassification", ("negative", "positive")
    with pytest.raises(InputError, match=r"b.csv.gz, row 3: .*postive"):
        build(compress_seq_cls, tmp_path, *head, dev_file=tmp_path / "*.csv*", max_seq_length=32)


def test_benchmark_scores_the_rows_of_all_the_files(tmp_path):
    files = [gzipped(tmp_path / f"{name}.csv.gz", "text,label\na good film,1\nit was dull,0\n") for name in "ab"]
    assert tool("benchmark", BEST, "--dev_file", *files, "--no_baselines", "--output_file", tmp_path / "out.json") == 0
    assert json.loads((tmp_path / "out.json").read_text())["rows"] == 4
