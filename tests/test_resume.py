"""A run that is killed goes on from where it was, to the result of one that never stopped."""

import json
import pickle
import random
import shutil
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import sentences, write_sentiment
from runs import assert_same_models, compress, started, status_of
from tiny import write_checkpoint

from compression_core import InputError, Split, Splits
from slimline.candidates.store import CandidateStore
from slimline.request import rows_digest
from slimline.stopwatch import Stopwatch
from slimline.storage.journal import journalled
from slimline.storage.output_folder import OutputFolder
from slimline.training.optimizer import Optimizer

BASE = "width_mult_0.75"
MILESTONES = (
    *("model", "dynamic/int8", f"training for dynabert in {BASE}", f"dynabert in {BASE}", f"{BASE}/model"),
    *(f"{BASE}/dynamic/quant_emb", f"{BASE}/mse8_1/int8", f"training for qat in {BASE}", f"qat in {BASE}"),
    f"{BASE}/int8",
)


class Killed(BaseException):
    """Nothing in a run catches it."""


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    return {
        "model_name_or_path": write_checkpoint(folder / "model"),
        "train_file": write_sentiment(folder / "train.tsv", 44),
        "dev_file": write_sentiment(folder / "dev.tsv", 60, 1),
        "threads": 1,
        "max_steps": 12,
        "save_steps": 4,
        "learning_rate": 1e-3,
    }


def break_off(monkeypatch, owner, name, call, task, **options):
    """Run until that call of a method."""
    method, calls = getattr(owner, name), iter(range(1, 10_000))

    def counted(*arguments, **keywords):
        if next(calls) == call:
            raise Killed
        return method(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, counted)
        status_of(task, **options)


@pytest.mark.slow
def test_ten_kills_at_seeded_moments_leave_the_scores_of_an_unbroken_run(given, tmp_path, capsys):
    """Each try is killed a random moment after a milestone. The next goes on from there, and so does a copy."""
    options = given | {"strategy": "dynabert+ptq+qat+embeddings", "algo_list": "mse", "batch_size_list": 8}
    whole, out, chance = compress("seq-cls", tmp_path / "whole", **options), tmp_path / "out", random.Random(7)

    def notes():
        index = out / "resume/index.json"
        return json.loads(index.read_text())["notes"] if index.exists() else {}

    for number, milestone in enumerate(MILESTONES):
        before, process = notes(), started("seq-cls", tmp_path / "said.txt", output_dir=out, **options)
        while process.is_alive() and (milestone not in notes() or notes() == before):
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.05))
        process.kill()
        process.join()
        said = (tmp_path / "said.txt").read_text()
        assert process.exitcode == -signal.SIGKILL, said
        assert ("resuming the unfinished run" in said) == bool(before)
        rest = shutil.copytree(out, tmp_path / f"rest_{number}")
        assert_same_models(compress("seq-cls", rest, **options), whole, rest, tmp_path / "whole")
        assert sorted(p.relative_to(rest) for p in rest.rglob("*") if p.suffix != ".log") == sorted(
            p.relative_to(tmp_path / "whole") for p in (tmp_path / "whole").rglob("*") if p.suffix != ".log"
        )
    said = capsys.readouterr().out
    assert all(words in said for words in ("dynabert: resuming", "dynabert was finished before", "qat: resuming"))


@pytest.mark.parametrize(
    ("options", "step", "said"),
    [
        ({"do_train": True, "gradient_accumulation_steps": 2}, 11, "fine-tuning: resuming after step 8"),
        ({"do_train": True, "strategy": "qat", "activation_quantize_type": "range_abs_max"}, 19, "qat: resuming"),
        pytest.param(
            {"strategy": "prune+qat", "prune_embeddings": True}, 6, "prune was finished", marks=pytest.mark.slow
        ),
    ],
)
def test_training_goes_on_from_its_checkpoint(given, tmp_path, monkeypatch, capsys, options, step, said):
    options, out = given | options | {"max_metric_drop": 5}, tmp_path / "out"
    whole = compress("seq-cls", tmp_path / "whole", **options)
    break_off(monkeypatch, Optimizer, "step", step, "seq-cls", output_dir=out, **options)
    assert_same_models(compress("seq-cls", out, **options, overwrite_output_dir=True), whole, out, tmp_path / "whole")
    assert said in capsys.readouterr().out


@pytest.mark.slow
def test_a_cascade_keeps_its_trained_stages_and_its_folds(given, tmp_path, monkeypatch, capsys):
    options = given | {"cascade_model_layers": "1;2", "difficulty_runs": 1, "difficulty_folds": 2, "max_steps": 6}
    options |= {"max_metric_drop": 100, "dar_weight": 0.5}
    options["cascade_model_name_or_path"] = ";".join([str(options.pop("model_name_or_path"))] * 2)
    whole, out = compress("cascade", tmp_path / "whole", **options), tmp_path / "out"
    break_off(monkeypatch, Optimizer, "step", 18, "cascade", output_dir=out, **options)
    capsys.readouterr()
    assert_same_models(compress("cascade", out, **options), whole, out, tmp_path / "whole")
    said = capsys.readouterr().out
    assert "fine-tuning: resuming after step 4" in said
    assert "difficulty" not in said.replace(str(tmp_path), "")


@pytest.fixture
def unfinished(given, tmp_path, monkeypatch):
    """A run on files of its own, without labels, that has saved its original and one candidate."""
    own = {"model_name_or_path": shutil.copytree(given["model_name_or_path"], tmp_path / "model")}
    (tmp_path / "text.txt").write_text("\n".join(sentences(60)))
    options = {**own, "train_file": tmp_path / "text.txt", "strategy": "ptq", "algo_list": "avg", "batch_size_list": 4}
    options |= {"output_dir": tmp_path / "out", "max_metric_drop": 100}
    break_off(monkeypatch, CandidateStore, "add", 2, "seq-cls", **options)
    return options


def test_changed_options_weights_or_data_are_another_run(unfinished, tmp_path, capsys):
    def refused(**more):
        return status_of("seq-cls", **unfinished | more) == 2 and "--overwrite_output_dir" in capsys.readouterr().err

    assert refused(seed=1)
    for file in (tmp_path / "model/model.safetensors", tmp_path / "text.txt"):
        before = file.read_bytes()
        file.write_bytes(before[:-4] + b"b" + before[-3:])
        assert refused()
        file.write_bytes(before)
    assert status_of("seq-cls", **unfinished, seed=1, overwrite_output_dir=True) in (0, 3)
    assert "resuming" not in capsys.readouterr().out
    assert not (tmp_path / "out/resume").exists()


@pytest.mark.parametrize("damaged", [None, "dynamic/int8.onnx", "resume/index.json"])
def test_only_files_that_are_as_they_were_are_taken_over(unfinished, tmp_path, damaged):
    out = tmp_path / "out"
    times = {name: (out / name).stat().st_mtime_ns for name in ("model.onnx", "dynamic/int8.onnx")}
    if damaged:
        (out / damaged).write_bytes(b"\0" * (out / damaged).stat().st_size)
    report = compress("seq-cls", **unfinished)
    redone = [name for name in times if (out / name).stat().st_mtime_ns != times[name]]
    assert redone == {None: [], "dynamic/int8.onnx": ["dynamic/int8.onnx"], "resume/index.json": [*times]}[damaged]
    assert any("changed" in warning for warning in report["warnings"]) == bool(damaged)
    assert report["original"]["score"] == 100
    assert report["seconds"]["export"] > 0


def test_a_later_releases_notes_are_refused_and_kept(unfinished, tmp_path, capsys):
    index = tmp_path / "out/resume/index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    before = sorted(index.parent.iterdir())
    assert status_of("seq-cls", **unfinished) == 2
    assert "index.json: format_version 2 is newer" in capsys.readouterr().err
    assert sorted(index.parent.iterdir()) == before


def test_any_row_tells_runs_apart():
    rows = sentences(20_000)

    def digest(rows):
        return rows_digest(Splits(Split("train", rows), Split("dev", [])))

    assert len({digest([*rows[:at], "changed", *rows[at + 1 :]]) for at in range(5)}) == 5


def test_notes_are_only_for_the_code_that_wrote_them_and_can_run_none(tmp_path):
    def opened():
        folder = OutputFolder(tmp_path / "out", "run", [], False)
        return journalled(folder, [tmp_path], Stopwatch(), [])

    with opened() as notes:
        notes.keep("array", [np.arange(3), np.float32(2)])
        notes.keep("function", [SimpleNamespace()])
        notes.unfinished = True
    with opened() as notes:
        assert pickle.dumps([*notes.recall("array")]) == pickle.dumps([np.arange(3), np.float32(2)])
        with pytest.raises(InputError, match="SimpleNamespace"):
            next(notes.recall("function"))
        notes.unfinished = True
    (tmp_path / "task.py").write_text("# edited")
    with opened() as notes:
        assert notes.recall("array") is None
