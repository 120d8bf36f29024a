"""A finished run's command, given again, changes nothing. No other way into its folder loses `best/` either."""

import json
import shutil

import pytest
from jobs import write_sentiment
from runs import SCRIPTS, compress, contents, status_of
from tiny import write_checkpoint
from trainers import classifier_trainer

import slimline
from compression_core import InputError
from slimline.candidates.store import CandidateStore

QUICK = {"strategy": "embeddings", "max_metric_drop": 100}


@pytest.fixture
def given(tmp_path):
    return {
        "model_name_or_path": write_checkpoint(tmp_path / "model"),
        "train_file": write_sentiment(tmp_path / "train.tsv", 40),
        "dev_file": write_sentiment(tmp_path / "dev.tsv", 20, 1),
        "output_dir": tmp_path / "out",
        "threads": 1,
    }


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("task", "options", "status"),
    [
        ("seq-cls", {"time_budget": "3s", "target_speedup": 1000}, 3),
        ("seq-cls", {"do_train": True, "max_steps": 2}, 0),
        pytest.param(
            "cascade",
            {"cascade_model_layers": "1;2", "max_steps": 2, "max_metric_drop": 100},
            None,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_finished_run_says_so_and_changes_nothing(given, capsys, task, options, status):
    options, out = given | options, given["output_dir"]
    if task == "cascade":
        options["cascade_model_name_or_path"] = "{0};{0}".format(given["model_name_or_path"])
    first, before = status_of(task, **options), contents(out)
    assert first == status if status is not None else first in (0, 3)  # a tiny cascade may be slower
    table = capsys.readouterr().out.split("  model ")[-1]
    for more in ({}, {"overwrite_output_dir": True}):
        assert status_of(task, **options, **more) == first
        said = capsys.readouterr().out
        assert "already finished; to start again" in said and table in said
    assert slimline.compress(task, **options) == json.loads((out / "report.json").read_text())
    assert contents(out) == before


def test_a_run_stays_finished_when_the_tasks_code_changes(given, tmp_path):
    task = shutil.copytree(SCRIPTS["seq-cls"].parent, tmp_path / "task")
    report, before = slimline.compress(task, **given, **QUICK), contents(given["output_dir"])
    with (task / "data.py").open("a") as file:
        file.write("# edited\n")
    assert slimline.compress(task, **given, **QUICK)["best"]["throughput"] == report["best"]["throughput"]
    assert contents(given["output_dir"]) == before


def test_a_run_that_the_first_release_finished_is_never_cleared_by_its_own_command(given, capsys):
    out = given["output_dir"]
    status_of("seq-cls", **given, **QUICK)
    files = [name for name in json.loads((out / "manifest.json").read_text())["files"] if name != "framework.log"]
    (out / "manifest.json").write_text(json.dumps({"format_version": 1, "fingerprint": "old", "files": files}))
    before = contents(out)
    assert [status_of("seq-cls", **given, **QUICK, overwrite_output_dir=flag) for flag in (False, True)] == [2, 2]
    assert "an earlier release finished" in capsys.readouterr().err
    assert contents(out) == before
    assert compress("seq-cls", **given, do_eval=True, overwrite_output_dir=True)["best"] is None
    assert not (out / "best").exists()


@pytest.mark.parametrize("overwrite", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_starting_again_keeps_best_until_the_new_run_has_finished(given, monkeypatch, overwrite):
    out, again = given["output_dir"], {"seed": 1, "overwrite_output_dir": True} if overwrite else {}
    status_of("seq-cls", **given, **QUICK)
    best, graph = contents(out / "best"), (out / "best/model.onnx").read_bytes()
    if not overwrite:
        (out / "report.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(CandidateStore, "add", interrupt)
        assert [status_of("seq-cls", **given, **QUICK, **again) for _ in range(2)] == [1, 1]
    assert contents(out / "best") == best
    assert (out / "resume/earlier_best/model.onnx").read_bytes() == graph
    assert status_of("seq-cls", **given, **QUICK, **again) in (0, 3)
    assert contents(out / "best") != best and not (out / "resume").exists()


@pytest.mark.slow
def test_an_export_that_has_gone_is_made_again(given, tmp_path, capsys):
    options = given | {"do_export": True, "export_model_dir": tmp_path / "export"}
    assert [status_of("seq-cls", **options) for _ in range(2)] == [0, 0]
    assert "already finished" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "export")
    assert status_of("seq-cls", **options) == 0
    assert (tmp_path / "export/model.onnx").is_file()


def test_a_trainers_run_is_finished_only_for_the_same_rows_and_scores(tmp_path):
    trainer, out = classifier_trainer(tmp_path, **QUICK), tmp_path / "out"
    trainer.compress(lambda *_: 0.5)
    before = contents(out)
    assert trainer.compress(lambda *_: 0.5)["original"]["score"] == 50
    with pytest.raises(InputError, match=r"scored 50.00, not 70.00.*--overwrite_output_dir"):
        trainer.compress(lambda *_: 0.7)
    assert contents(out) == before
    trainer.args.overwrite_output_dir = True
    assert trainer.compress(lambda *_: 0.7)["original"]["score"] == 70


@pytest.mark.parametrize("name", ["train_dataset", "eval_dataset"])
@pytest.mark.parametrize("field", ["input_ids", "token_type_ids", "labels"])
def test_any_input_or_label_of_any_row_tells_a_trainers_runs_apart(tmp_path, monkeypatch, name, field):
    trainer, seen = classifier_trainer(tmp_path, dry_run=True), set()
    rows = [*getattr(trainer, name)] * 20
    monkeypatch.setattr("slimline.run_folder.OutputFolder", lambda _, digest, *__: seen.add(digest) or interrupt())
    for at in (0, 1, 150, len(rows) - 1):
        value = rows[at][field]
        changed = 1 - value if field == "labels" else [value[0], 1, *value[2:]]
        setattr(trainer, name, [*rows[:at], {**rows[at], field: changed}, *rows[at + 1 :]])
        with pytest.raises(KeyboardInterrupt):
            trainer.compress()
    assert len(seen) == 4
