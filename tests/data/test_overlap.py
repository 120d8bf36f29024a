"""Rows that are scored on are not fitted on."""

import json

import pytest
from jobs import sentences
from runs import compress, status_of
from tiny import write_checkpoint
from trainers import classifier_trainer

import slimline
from compression_core import InputError
from slimline.data.task_data import TaskData

TEXTS = list(dict.fromkeys(sentences(60)))[:50]


def classified(text, odd):
    return {"text": text, "label": ["negative", "positive"][odd]}


def tagged(text, odd):
    return {"tokens": text.split(), "ner_tags": [["O", "B-PER"][odd]] + ["O"] * (len(text.split()) - 1)}


def asked(text, odd):
    context = "anna lives in paris"
    return {"question": text, "context": context, "answers": {"text": [context[: 4 + 6 * odd]], "answer_start": [0]}}


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def files(folder, row, **texts):
    """Train has the first 30 texts, and the first two again in capitals and with other labels."""
    train = [row(text, at % 2) for at, text in enumerate([*TEXTS[:30], TEXTS[1].upper(), f" {TEXTS[0].upper()}"])]
    given = {"train": train} | {name: [row(text, 1) for text in some] for name, some in texts.items()}
    return {f"{name}_file": write(folder / f"{name}.jsonl", rows) for name, rows in given.items()}


@pytest.mark.parametrize(
    ("task", "row", "options"),
    [
        ("seq-cls", classified, {}),
        ("cascade", classified, {"cascade_model_layers": "1;2"}),
        ("token-cls", tagged, {}),
        ("qa", asked, {"max_query_length": 20, "doc_stride": 8}),
    ],
)
def test_shared_rows_are_counted_and_leave_train_whatever_their_labels(tmp_path, capsys, task, row, options):
    given = files(tmp_path, row, dev=[*TEXTS[:3], *TEXTS[30:40]], test=[TEXTS[9], *TEXTS[40:]])
    model, out = write_checkpoint(tmp_path / "model", head=None), tmp_path / "out"
    if task == "cascade":
        options = options | {"cascade_model_name_or_path": f"{model};{model}"}
    assert status_of(task, model_name_or_path=model, output_dir=out, dry_run=True, **given, **options) == 0
    plan = json.loads((out / "plan.json").read_text())
    assert plan["overlap"] == {"dev_rows": 3, "test_rows": 1, "removed_from_train": 6}
    assert [plan[name]["rows"] for name in ("train", "dev", "test")] == [26, 13, 11]
    assert "3 dev rows and 1 test rows are also in train; left out: 6 from train" in capsys.readouterr().out


def test_finding_a_taggers_text_prints_no_warning_about_its_tags(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("warnings.warn", lambda message, *_, **__: shown.append(str(message)))
    given = files(tmp_path, tagged, dev=TEXTS[30:40])
    model = write_checkpoint(tmp_path / "model", head=None)
    assert status_of("token-cls", model_name_or_path=model, output_dir=tmp_path / "out", dry_run=True, **given) == 0
    assert not [message for message in shown if "NE tag" in message]


def test_rows_are_compared_as_far_as_the_model_reads_them(tmp_path):
    start = "the film was very good and the plot was "
    given = {
        "train_file": write(tmp_path / "t.jsonl", [classified(t, 0) for t in (start + "bad", "the film is", "it")]),
        "dev_file": write(tmp_path / "d.jsonl", [classified(start + "dull", 1)]),
        "model_name_or_path": write_checkpoint(tmp_path / "model"),
    }
    plans = [
        slimline.compress("seq-cls", **given, output_dir=tmp_path, dry_run=True, max_seq_length=n) for n in (8, 20)
    ]
    assert [plan["overlap"]["removed_from_train"] for plan in plans] == [1, 0]


def test_one_file_for_both_is_divided_and_no_scored_row_is_fitted_on(tmp_path, monkeypatch):
    data, fitted, scored, draw = files(tmp_path, classified)["train_file"], set(), set(), TaskData.training_batches

    def watched(task_data, *arguments):
        fitted.update(row["text"].lower().strip() for row in task_data.task.splits.train.take())
        scored.update(row["text"].lower().strip() for row in task_data.task.splits.dev.take())
        return draw(task_data, *arguments)

    monkeypatch.setattr(TaskData, "training_batches", watched)
    options = {"model_name_or_path": write_checkpoint(tmp_path / "model"), "train_file": data, "dev_file": data}
    report = compress("seq-cls", tmp_path / "out", **options, do_train=True)
    assert (len(fitted), len(scored), fitted & scored) == (15, 15, set())
    assert report["overlap"] == {
        "dev_rows": 32,
        "removed_from_dev": report["rows"]["train"],
        "removed_from_train": report["rows"]["dev"],
    }
    assert any("divided between fitting and scoring" in warning for warning in report["warnings"])


def test_a_trainers_rows_are_kept_apart_too(tmp_path):
    trainer = classifier_trainer(tmp_path, dry_run=True)
    own, shared = trainer.train_dataset, [{**row, "labels": 0} for row in trainer.eval_dataset[:4]]
    trainer.train_dataset = [*shared, *own]
    plan = trainer.compress()
    assert (plan["overlap"], plan["train"]["rows"]) == ({"dev_rows": 4, "removed_from_train": 4}, len(own))
    trainer.train_dataset = trainer.eval_dataset
    assert [trainer.compress()[name]["rows"] for name in ("train", "dev")] == [8, 8]
    with pytest.raises(InputError, match="leaves none to fit on"):
        trainer.compress(lambda *_: 1)
