"""One output, booleans, missing labels, and the layouts of other classifiers."""

import json

import numpy as np
import pytest
from classifier_building import MULTI, SENTIMENT, TEXTS, build, labelled, labels_of, on
from slimline.tasks.sequence_classification import compress_seq_cls
from slimline.tasks.sequence_classification.data import read_split
from slimline.tasks.sequence_classification.evaluator import Evaluator
from task_building import write
from tiny import write_checkpoint
from tokenizer_kinds import word_piece

from compression_core import InputError
from compression_core.task import IGNORED

SINGLE = "single_label_classification"
UNNAMED = ("LABEL_0", "LABEL_1")


def jsonl(folder, rows):
    return write(folder / "data.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def answers(task, logits):
    evaluator = Evaluator(json.loads(json.dumps(task.settings)), word_piece())
    return evaluator.decode([], [], [(np.array([value]),) for value in logits])


@pytest.mark.parametrize(
    "cells", ["1010", ["True", "False"] * 2, ["toxic", "clean"] * 2, ["toxic", ""] * 2, ["1.0", "0.0"] * 2, [1, -1] * 2]
)
@pytest.mark.parametrize("stated", [None, MULTI])
def test_one_output_with_two_classes_is_a_sigmoid(tmp_path, cells, stated):
    task = on(path := labelled(tmp_path, cells), ("toxic",), stated)
    assert (labels_of(task), task.head.labels, task.outputs[0].kind.name) == ([1, 0, 1, 0], ("toxic",), "multi_label")
    assert read_split(path, task.settings).take() == task.splits.dev.take()
    evaluator, rows, given = task.evaluator, task.splits.dev.take(), answers(task, [2, -2, -1, -3])
    assert given[:2] == [{"label": "toxic", "score": 0.880797}, {"label": "not toxic", "score": 0.119203}]
    scores = evaluator.scores(evaluator.tally(given, evaluator.references(rows)))
    assert (task.metrics[0], scores["accuracy"], round(scores["f1"])) == ("accuracy", 75, 67)
    assert [feature.targets["logits"].tolist() for feature in evaluator.encode(rows)] == [[1], [0], [1], [0]]


def test_one_output_is_a_regression_if_the_labels_the_config_or_the_option_say_so(tmp_path):
    binary, real = labelled(tmp_path, "1010"), labelled(tmp_path, [0, 0.5, 1], "real.csv")
    for task in (
        build(("toxic",), train_file=real, dev_file=binary),
        on(binary, ("toxic",), "regression"),
        on(binary, ("toxic",), problem_type="regression"),
    ):
        assert (task.metrics[0], answers(task, [2])) == ("spearman", [{"value": 2}])
    assert on(binary, ("toxic",), "regression", problem_type=SINGLE).metrics[0] == "accuracy"


def test_one_output_without_labels_gives_the_pipelines_score(tmp_path):
    path = write(tmp_path / "a.txt", "\n".join(TEXTS))
    assert answers(on(path, ("toxic",)), [2]) == [{"label": "toxic", "score": 0.880797}]
    ranker = on(path, ("LABEL_0",))
    assert (ranker.metrics[0], answers(ranker, [2])) == ("spearman", [{"value": 2, "score": 0.880797}])


def test_one_output_takes_the_column_of_its_name(tmp_path):
    path = write(tmp_path / "a.csv", "text,threat,toxic\na b,0,1\nc d,1,0\n")
    assert labels_of(on(path, ("toxic",))) == [1, 0]


@pytest.mark.slow
def test_a_sigmoid_is_fine_tuned_on_partly_labelled_rows(tmp_path):
    model = write_checkpoint(tmp_path / "model", labels=("toxic",), layers=1)
    path = write(tmp_path / "a.csv", "text,label\n" + "awful dull,1\ngood fun,0\na film,-1\n" * 8)
    dev, out = write(tmp_path / "b.csv", "text,label\nawful dull dull,1\ngood fun fun,0\n"), tmp_path / "out"
    flags = f"--model_name_or_path {model} --train_file {path} --dev_file {dev} --output_dir {out} --do_train"
    assert compress_seq_cls.main([*flags.split(), "--max_steps", "30", "--learning_rate", "3e-3"]) == 0
    report = json.loads((out / "report.json").read_text())
    assert (report["metric"], report["original"]["score"]) == ("accuracy", 100)


@pytest.mark.parametrize(
    ("labels", "column", "true"),
    [
        (UNNAMED, "label", 1),
        ((), "label", 1),
        (("positive", "negative"), "label", 0),
        (("entailment", "not_entailment"), "label", 0),
        (("spam", "ham"), "is_spam", 0),
    ],
)
def test_booleans(tmp_path, labels, column, true):
    table = write(tmp_path / "a.csv", f"text,{column}\nwin a phone,TRUE\nlunch at noon,False\n")
    rows = jsonl(tmp_path, [{"text": "win a phone", column: True}, {"text": "lunch at noon", column: False}])
    assert labels_of(on(table, labels)) == labels_of(on(rows, labels)) == [true, 1 - true]


@pytest.mark.parametrize(
    ("header", "options"), [("label1,label2", {}), ("Tag 1,Tag 2", {}), ("main,other", {"label_column": "main,other"})]
)
def test_label_names_in_several_columns(tmp_path, header, options):
    path = write(tmp_path / "a.csv", f"text,{header}\nw x,b,a\nx y,NONE,b\ny z,a,\nz w,N/A,\n")
    task = on(path, (), **options)
    assert (task.outputs[0].kind.name, task.head.labels) == ("multi_label", ("a", "b"))
    assert labels_of(task) == labels_of(on(path, ("a", "b"), MULTI, **options)) == [[0, 1], [1], [0], []]


def studio(text, label):
    result = [{"from_name": "mood", "type": "choices", "value": {"choices": [label]}}]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": result, "was_cancelled": not label}]}


def cats(label):
    return {"cats": {name: float(name == label) for name in SENTIMENT} if label else {}}


LAYOUTS = {
    "fastText": lambda text, label: f"__label__{label} {text}" if label else text,
    "PaddleNLP": lambda text, label: f"{text}\t{label or -1}",
    "spaCy": lambda text, label: {"text": text, **cats(label)},
    "spaCy pairs": lambda text, label: [text, cats(label)],
    "Prodigy": lambda text, label: {"text": text, "accept": [label], "answer": "accept" if label else "ignore"},
    "Prodigy, yes or no": lambda text, label: {
        "text": text,
        "label": "POSITIVE",
        "answer": {"POSITIVE": "accept", "NEGATIVE": "reject", None: "ignore"}[label],
    },
    "Label Studio": studio,
    "doccano": lambda text, label: {"id": 1, "text": text, "label": [label] if label else [], "Comments": []},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layouts_of_other_tools(tmp_path, name):
    lines = [*map(LAYOUTS[name], TEXTS, ["POSITIVE", "NEGATIVE", "POSITIVE", None])]
    path = write(tmp_path / "a.txt", "\n".join(lines)) if isinstance(lines[0], str) else jsonl(tmp_path, lines)
    task = on(path)
    assert task.splits.train.take() == [{"text": t, "label": n} for t, n in zip(TEXTS, [1, 0, 1, None], strict=True)]
    assert labels_of(task) == [1, 0, 1]
    assert read_split(path, task.settings, labels=False).take() == [{"text": text} for text in TEXTS]


@pytest.mark.parametrize(
    "text",
    [
        "__label__a __label__b one, two\n__label__b three\n",
        'id,text,label,Comments\n1,"one, two",a#b,\n2,three,b,\n',
        'text,choice\n"one, two","{""choices"": [""a"", ""b""]}"\nthree,b\n',
    ],
)
def test_several_labels_in_those_layouts(tmp_path, text):
    rows = on(write(tmp_path / "a.txt", text), ()).splits.dev.take()
    assert rows == [{"text": "one, two", "label": [0, 1]}, {"text": "three", "label": [1]}]


def test_a_folder_for_each_class(tmp_path):
    folder = tmp_path / "reviews" / "train"
    for name in ("pos/1.txt", "neg/1.txt", "neg/.DS_Store", "unsup/1.txt", "urls_pos.txt"):
        write(folder / name, f"from\n{name}")
    task = on(folder)
    assert task.splits.dev.take() == [{"text": "from\nneg/1.txt", "label": 0}, {"text": "from\npos/1.txt", "label": 1}]
    assert (task.splits.train.source, len(task.splits.train)) == (str(folder), 3)
    assert len(read_split(folder, task.settings, labels=False)) == 3
    with pytest.raises(InputError, match="name one split's file or folder"):
        on(folder.parent)


@pytest.mark.parametrize(
    ("cells", "kind", "mask"),
    [
        ([0, 1, 2, -1, 0, 1, 2], "class", IGNORED),
        ([0, 1, 0, -1, 1], "class", IGNORED),
        (["a", "b", "a", -100], "class", IGNORED),
        (["a;b", "b", "a", -1], "multi_label", [IGNORED] * 2),
        ([0.5, 4.2, 3, -1], "regression", np.nan),
    ],
)
def test_an_unlabelled_row_is_only_text(tmp_path, capsys, cells, kind, mask):
    task = on(path := labelled(tmp_path, cells), ())
    assert (task.outputs[0].kind.name, len(task.splits.train), len(task.splits.dev)) == (
        kind,
        len(cells),
        len(cells) - 1,
    )
    assert not {"-1", "-100"} & {*task.head.labels}
    assert f"1 of {len(cells)} rows have no label" in capsys.readouterr().out
    np.testing.assert_equal(task.evaluator.encode(task.splits.train.take())[-1].targets["logits"], mask)
    assert len(read_split(path, task.settings)) == len(cells) - 1


def test_only_labelled_rows_are_held_out(tmp_path):
    splits = build(("a", "b"), train_file=labelled(tmp_path, [0, 1] * 10 + [-1] * 200)).splits
    assert (len(splits.train), len(splits.dev)) == (218, 2)


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        ((), [-1, 1, 1], [0, 1, 1]),
        ((), [-2, -1, 0], [0, 1, 2]),
        ((), [-0.5, -1, 2], [-0.5, -1, 2]),
        (("score",), [-1, 1, -0.5], [-1, 1, -0.5]),
        (("1", "0", "-1"), [-1, 0, 1], [2, 1, 0]),
        (("POS", "NEG"), [-1, 1, 1], [1, 0, 0]),
        (("negative", "neutral", "positive"), [-1, 0, 1], [0, 1, 2]),
    ],
)
def test_negative_numbers_can_be_labels(tmp_path, labels, cells, expected):
    assert labels_of(on(labelled(tmp_path, cells), labels)) == expected


@pytest.mark.parametrize("labels", [(), ("LABEL_0", "LABEL_1", "LABEL_2")])
def test_an_ambiguous_negative_label_is_settled_by_a_list(tmp_path, labels):
    path = labelled(tmp_path, [-1, 0, 1] * 2)
    with pytest.raises(InputError, match="--label_names_file"):
        on(path, labels)
    assert labels_of(on(path, labels, label_names_file=write(tmp_path / "n.txt", "-1\n0\n1\n"))) == [0, 1, 2] * 2
    assert labels_of(on(path, labels, label_names_file=write(tmp_path / "n.txt", "0\n1\n2\n"))) == [0, 1] * 2


def test_a_regression_keeps_its_polarity(tmp_path):
    task = on(path := labelled(tmp_path, [-1, 0, 1]), ("score",), "regression")
    assert labels_of(task) == [row["label"] for row in read_split(path, task.settings).rows] == [-1, 0, 1]


def test_an_export_that_nobody_annotated_is_plain_text(tmp_path):
    assert not on(jsonl(tmp_path, [{"id": 1, "data": {"text": text}} for text in TEXTS])).splits.dev.labelled


@pytest.mark.slow
def test_a_new_multi_label_head_trains_beside_unlabelled_rows(tmp_path):
    model = write_checkpoint(tmp_path / "model", head=None, layers=1)
    path = write(tmp_path / "a.csv", "text,label\n" + "awful dull,a;b\ngood fun,b\na film,-1\n" * 8)
    dev, out = write(tmp_path / "b.csv", "text,label\nawful dull dull,a;b\ngood fun fun,b\n"), tmp_path / "out"
    flags = f"--model_name_or_path {model} --train_file {path} --dev_file {dev} --output_dir {out} --do_train"
    assert compress_seq_cls.main([*flags.split(), "--max_steps", "40", "--learning_rate", "3e-3"]) == 0
    assert json.loads((out / "report.json").read_text())["original"]["score"] == 100
