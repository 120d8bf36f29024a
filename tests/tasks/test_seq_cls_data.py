import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import task_building
from classifier_building import MULTI, SENTIMENT, TEXTS, build, labelled, labels_of, on, saved, script
from hypothesis import given, settings
from hypothesis import strategies as st
from slimline.tasks.sequence_classification import data

from compression_core import InputError, folder_package

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "tasks" / "sequence_classification"


def lines(layout, labels, header=""):
    return header + "".join(layout.format(text=t, label=label) for t, label in zip(TEXTS, labels, strict=True))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (lines("{text},{label}\n", "1010", "sentence,label\n"), "utf-8-sig"),
        (lines("{label}\t{text}\r\n", "1010"), "utf-16"),
        (lines("{label};x;{text}\n\n", ["Positive", "negative", " POSITIVE ", "0.0"], "Label;Note;TEXT\n"), "utf-8"),
        (lines("{text},{label}\n", "1010", "My export\n\nFeedback,Evaluation\n"), "utf-8"),
        (lines('{{"label": {label}, "review": "{text}"}}\n', "1010"), "utf-8"),
    ],
)
def test_saved_forms_give_the_same_rows(tmp_path, text, encoding):
    rows = on(saved(tmp_path, text, encoding=encoding)).splits.dev.take()
    assert rows == [{"text": text, "label": label} for text, label in zip(TEXTS, [1, 0, 1, 0], strict=True)]


def test_plain_text_has_no_labels(tmp_path):
    task = on(saved(tmp_path, "\n".join(TEXTS), "data.txt"))
    assert not task.splits.dev.labelled
    assert task.splits.dev.take() == [{"text": text} for text in TEXTS]
    assert task.label_counts(task.splits.dev) == {}


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        (lines("{text},{label}\n", ["1", "0", "postive", "0"], "text,label\n"), SENTIMENT, "row 4: unknown"),
        (lines("{text},{label}\n", ["1", "", "1", "0"], "text,label\n"), SENTIMENT, "row 3: no label"),
        (lines("{text},{label}\n", "abab", "text,label\n"), ("LABEL_0", "LABEL_1"), "--label_names_file"),
        (lines("{text}\t{label}\n", ["0,1", *"010"]), SENTIMENT, "row 1: several labels.*--problem_type"),
        (lines("{text},{text},{label}\n", "1010", "text,review,label\n"), SENTIMENT, "--text_columns"),
        (lines("{text},{text},{label}\n", "1010", "left,right,label\n"), SENTIMENT, "--text_columns"),
        (lines("{text},{label}\n", "1010", "sentence1,label\n"), SENTIMENT, "not both of"),
        (lines("{text}\t{label}\t{label}\n", "1010"), SENTIMENT, "--label_column"),
        (lines("{text}, {text}\n", "1010"), SENTIMENT, "sentences with a comma each"),
        (lines("{label} {text}\n", "1010"), SENTIMENT, "looks like a label"),
        (lines("{text}\t{label}\n", ["1,5", "2", "3,4", "2"]), (), "decimal number or two labels"),
        (lines("{text}\t{label}\n", ["1,500", "2", "3", "2"]), ("score",), "decimals or thousands"),
        (lines("{text},{label}\n", [1.5, "n/a", 2.5, 3], "text,label\n"), (), "row 3: .*not a usable number"),
        (lines("{text},{label}\n", [1.5, 2, 3, 4], "text,label\n") + "Total,10.5\n", (), "row 6: .*totals"),
        (lines("{text},{label}\n", "1111", "text,label\n"), (), "single class"),
        (lines("{text}\n", "1111", "text\n"), (), "needs labelled examples"),
        (lines(",{label}\n", "1010", "text,label\n"), SENTIMENT, "no row has a text"),
        ('{"text": "a", "label": 1}\n{"label": 0}\n', SENTIMENT, "row 2: 'text' is missing"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_faults_and_ambiguities_are_named(tmp_path, text, labels, message):
    with pytest.raises(InputError, match=message):
        on(saved(tmp_path, text), labels)


def test_options_settle_the_columns(tmp_path):
    path = saved(tmp_path, lines("{text},b {text},{label},1\n", "1010", "left,right,mine,theirs\n"))
    task = on(path, text_columns=("RIGHT", "1"), label_column="mine")
    assert task.splits.dev.rows[1] == {"text": f"b {TEXTS[1]}", "text_pair": TEXTS[1], "label": 0}
    assert not on(path, text_columns=("left",), label_column="none").splits.dev.labelled


def test_a_label_list_names_a_models_placeholders(tmp_path):
    path = saved(tmp_path, lines("{text},{label}\n", ["good", "bad", "good", "bad"], "text,label\n"))
    for name, options in (("names.txt", {"label_names_file": tmp_path / "names.txt"}), ("labels.txt", {})):
        saved(tmp_path, "good\nbad\n", name)
        task = on(path, ("LABEL_0", "LABEL_1"), **options)
        assert (task.head.labels, labels_of(task)) == (("good", "bad"), [0, 1, 0, 1])


def test_given_label_names_travel_in_the_settings(tmp_path):
    path = saved(tmp_path, lines("{text}\t{label}\n", [4, 0, 4, 0]))
    task = on(path, label_names_file=saved(tmp_path, "4\tpositive\n0\tnegative\n", "names.txt"))
    rows = data.read_split(path, json.loads(json.dumps(task.settings))).take()
    assert [row["label"] for row in rows] == labels_of(task) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("labels", ["anger,joy", "joy", "", "Anger"]),
        ("labels", ["joy|anger", "joy", "", "anger"]),
        ("labels", ["['anger', 'joy']", "['joy']", "[]", "['anger']"]),
        ("labels", ["[1, 1]", "[0, 1]", "[0, 0]", "[1, 0]"]),
        ("joy\tanger", ["1\t1", "1\t0", "0\t0", "0\t1"]),
    ],
)
def test_forms_of_several_labels(tmp_path, header, cells):
    task = on(saved(tmp_path, lines("{text}\t{label}\n", cells, f"text\t{header}\n")), ("anger", "joy"), MULTI)
    assert labels_of(task) == [[0, 1], [1], [], [0]]
    assert task.settings["multi_label_threshold"] == 0.5


@pytest.mark.parametrize(
    ("column", "cells", "kind", "labels", "targets"),
    [
        ("label", ["b", "a", "B", "b"], "class", ("a", "b"), [1, 0, 1, 1]),
        ("label", ["Arts, Crafts", "Tools"] * 2, "class", ("Arts, Crafts", "Tools"), [0, 1, 0, 1]),
        ("label", ["b,a", "a", "b", "a"], "multi_label", ("a", "b"), [[0, 1], [0], [1], [0]]),
        ("score", ["1,5", "2", "0,25", "3,125"], "regression", ("score",), [1.5, 2, 0.25, 3.125]),
    ],
)
def test_a_new_head_follows_the_data(tmp_path, column, cells, kind, labels, targets):
    task = on(saved(tmp_path, lines("{text};{label}\n", cells, f"text;{column}\n")), ())
    assert (task.outputs[0].kind.name, task.head.labels, labels_of(task)) == (kind, labels, targets)


def test_a_column_of_flags_names_the_row_with_another_value(tmp_path):
    path = saved(tmp_path, "text,anger,joy\n" + "a film,0,1\n" * 500 + "a film,2,0\n")
    with pytest.raises(InputError, match="row 502: not a 0 or a 1"):
        on(path, ("anger", "joy"), MULTI)


def test_the_files_of_a_run_must_agree(tmp_path):
    train = saved(tmp_path, lines("{text},{label}\n", "abab", "text,label\n"))
    pairs = saved(tmp_path, "text_a,text_b,label\nx,y,a\n", "pairs.csv")
    with pytest.raises(InputError, match=r"pairs.csv has a pair"):
        build((), train_file=train, dev_file=pairs)
    with pytest.raises(InputError, match=r"dev.csv, row 2: unknown label 'c'"):
        build((), train_file=train, dev_file=saved(tmp_path, "text,label\nx,c\n", "dev.csv"))


def test_prediction_ignores_labels_and_keeps_every_row(tmp_path):
    model = {"problem_type": "single_label_classification", "id2label": {"0": "a", "1": "b"}, "pair": False}
    split = data.read_split(saved(tmp_path, "text,label\nfirst,what\n,a\nlast,\n"), model, labels=False)
    assert (split.labelled, split.take()) == (False, [{"text": "first"}, {"text": ""}, {"text": "last"}])
    assert data.row_from_text([" cafe\u0301 "], model) == {"text": " cafe\u0301 "}
    with pytest.raises(InputError, match="takes one text"):
        data.row_from_text(["a", "b"], model)


def test_clue_spans_are_marked_by_offset(tmp_path):
    spans = {"span1_text": "猫", "span1_index": 4, "span2_text": "它", "span2_index": 3}
    row = {"text": " 猫说它猫", "target": spans, "label": "false"}
    task = on(saved(tmp_path, json.dumps(row), "a.json"), ("LABEL_0", "LABEL_1"))
    assert task.splits.dev.take() == [{"text": " 猫说[它]_猫_", "label": 1}]
    with pytest.raises(InputError, match="row 1: span1_text '猫' is not at character 4"):
        on(saved(tmp_path, json.dumps(row | {"text": "猫说它"}), "a.json"), ("true", "false"))


def test_subsets_of_a_folder_laid_out_as_on_the_hub(tmp_path):
    import datasets

    subsets = {
        "qnli": ({"question": "q", "sentence": "s"}, ["positive", "negative"], ("q", "s")),
        "csl": ({"corpus_id": 7, "abst": "摘要", "keyword": ["甲", "乙"]}, ["0", "1"], ("甲 乙", "摘要")),
    }
    configs = []
    for subset, (row, names, _) in subsets.items():
        files = [{"split": split, "path": f"{subset}/{split}-*"} for split in ("train", "validation", "test")]
        configs.append({"config_name": subset, "data_files": files})
        for split, labels in (("train", [0, 1, 1]), ("validation", [0, 1]), ("test", [-1])):
            part = datasets.Dataset.from_list([row | {"label": label, "idx": 0} for label in labels])
            part = part.cast_column("label", datasets.ClassLabel(names=names))
            part.to_parquet(tmp_path / subset / f"{split}-00000-of-00001.parquet")
    saved(tmp_path, f"---\nconfigs: {json.dumps(configs)}\n---\n", "README.md")
    for subset, labels in (("qnli", [1, 0]), ("csl", [0, 1])):
        task = build(dataset=f"{tmp_path} {subset}")
        row = task.splits.dev.rows[0]
        assert ((row["text"], row["text_pair"]), labels_of(task)) == (subsets[subset][2], labels)
        assert (len(task.splits.train), task.splits.test) == (3, None)
    with pytest.raises(InputError, match=r"qnli.*--train_file"):
        build(dataset=f"{tmp_path} absent")


def test_a_copied_folder_names_itself_and_reads_the_sample(tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "my_task")
    task = build(
        script=import_module(f"{folder_package(copy)}.compress_seq_cls"),
        train_file=copy / "sample" / "train.tsv",
        dev_file=copy / "sample" / "dev.tsv",
    )
    assert task.settings["task"] == "my_task"
    assert task.label_counts(task.splits.train) == {"NEGATIVE": 200, "POSITIVE": 200}
    assert task.label_counts(task.splits.dev) == {"NEGATIVE": 300, "POSITIVE": 300}


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([str.lower, str.title, None])), min_size=4, max_size=4),
    st.permutations(["{text}", "{label}"]),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_labels_never_depend_on_order_or_spelling(tmp_path_factory, labels, fields, separator, has_header):
    layout = separator.join(fields) + "\n"
    cells = [spell(SENTIMENT[label]) if spell else label for label, spell in labels]
    text = lines(layout, cells, layout.format(text="Text", label="Label") if has_header else "")
    assert labels_of(on(saved(tmp_path_factory.mktemp("labels"), text))) == [label for label, _ in labels]


@pytest.mark.slow
@task_building.needs_real_data
@pytest.mark.parametrize(
    ("train", "dev", "rows", "kind", "labels", "pair"),
    [
        ("sst2/train.tsv", "dev.tsv", (67349, 872), "class", 2, False),
        ("mrpc/train.tsv", "dev.tsv", (3668, 408), "class", 2, True),
        ("stsb/train.tsv", "dev.tsv", (5749, 1500), "regression", 1, True),
        ("banking77/train.csv", "test.csv", (10003, 3080), "class", 77, False),
        ("goemotions/train-sample.tsv", "dev.tsv", (6000, 5426), "multi_label", 28, False),
        ("tnews/train-sample.json", "dev.json", (3100, 10000), "class", 15, False),
        ("cluewsc2020/train.json", "dev.json", (1244, 304), "class", 2, False),
    ],
)
def test_public_data_sets_need_no_options(capsys, train, dev, rows, kind, labels, pair):
    dev = (task_building.REAL_DATA / train).with_name(dev)
    task = build((), train_file=task_building.REAL_DATA / train, dev_file=dev)
    assert (len(task.splits.train), len(task.splits.dev)) == rows
    assert (task.outputs[0].kind.name, len(task.head.labels), task.settings["pair"]) == (kind, labels, pair)
    assert data.read_split(dev, task.settings).rows.to_list() == task.splits.dev.rows.to_list()
    assert capsys.readouterr().err == ""


def test_a_data_sets_label_list_counts_and_its_messages_name_the_split(tmp_path):
    import datasets

    saved(tmp_path, "pos\nneg\n", "labels.txt")
    path = labelled(tmp_path, "011", "dev.csv")
    assert labels_of(build(dataset=str(tmp_path))) == [1, 0, 0]
    path.unlink()
    datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 1, 7]}).to_parquet(tmp_path / "dev.parquet")
    with pytest.raises(InputError, match="unknown label '7'") as error:
        build(dataset=str(tmp_path))
    assert str(error.value).startswith(f"{tmp_path} (validation), row 4")


def test_abbreviated_labels_keep_the_head(tmp_path):
    task = on(labelled(tmp_path, ["pos", "neg"] * 5), do_train=True)
    assert (labels_of(task)[:2], task.head.fresh) == ([1, 0], False)


@pytest.mark.parametrize(("cells", "warns"), [("01", True), ("12", True), ("012", False)])
def test_ids_that_cover_too_few_classes_draw_a_warning(tmp_path, capsys, cells, warns):
    build(("bad", "fair", "good"), dev_file=labelled(tmp_path, cells * 10))
    assert ("has 2 classes, but the model 3" in capsys.readouterr().err) == warns


def test_other_classes_get_a_new_head_only_in_training(tmp_path, capsys):
    path = labelled(tmp_path, ["negative", "neutral", "positive"] * 5)
    with pytest.raises(InputError, match=r"'neutral'.*--do_train"):
        on(path)
    head = on(path, do_train=True).head
    assert (head.fresh, head.labels) == (True, ("negative", "neutral", "positive"))
    assert "head is replaced" in capsys.readouterr().out
    with pytest.raises(InputError, match="unknown label 'postive'"):
        on(labelled(tmp_path, ["negative", "positive"] * 9 + ["postive"] * 2), do_train=True)


def test_a_list_of_other_classes_is_not_matched_by_order(tmp_path):
    path, names = labelled(tmp_path, "0101"), saved(tmp_path, "spam\nham\n", "labels.txt")
    with pytest.raises(InputError, match=r"--label_names_file.*--do_train"):
        on(path)
    assert on(path, do_train=True).head.labels == ("spam", "ham")
    assert on(path, do_train=True, label_names_file=names).head.labels == SENTIMENT


def test_a_threshold_needs_several_labels(tmp_path):
    with pytest.raises(InputError, match="--multi_label_threshold has no effect"):
        on(labelled(tmp_path, "01"), multi_label_threshold=0.3)


def test_truncation_draws_one_warning(tmp_path, capsys):
    path = saved(tmp_path, "text,label\n" + "a film,1\n" * 3 + "a film " * 20 + ",0\n")
    task_building.build(script, tmp_path, "SequenceClassification", SENTIMENT, dev_file=path, max_seq_length=16)
    assert capsys.readouterr().err.count("25.0% of the dev rows") == 1
