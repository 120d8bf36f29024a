"""Output folders that already hold something, and stored files that are damaged."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from jobs import write_sentiment
from runs import contents, status_of, tool
from tiny import write_checkpoint
from tokenizers import Tokenizer

from compression_core.models.tokenizer import write_tokenizer

STORED = Path(__file__).parents[1] / "stored/1"


@pytest.fixture
def given(tmp_path):
    (tmp_path / "out").mkdir()
    model, data = write_checkpoint(tmp_path / "model"), write_sentiment(tmp_path / "a.tsv", 20)
    return {"model_name_or_path": model, "train_file": data, "output_dir": tmp_path / "out"}


@pytest.mark.parametrize("stray", ["model.safetensors", "tokenizer_config.json"])
def test_a_checkpoint_is_not_saved_where_another_models_files_would_be_read_for_it(given, capsys, stray):
    (given["output_dir"] / stray).write_text("{}")
    assert status_of("seq-cls", **given, do_train=True, overwrite_output_dir=True) == 2
    assert f"another model's {stray}" in capsys.readouterr().err


@pytest.mark.parametrize("content", ['{"mine": 1}', '{"format_version": 1}'])
def test_a_dry_run_replaces_its_own_plan_but_not_the_users(given, content):
    plan = given["output_dir"] / "plan.json"
    plan.write_text(content)
    assert (status_of("seq-cls", **given, dry_run=True, overwrite_output_dir=True), plan.read_text()) == (2, content)
    plan.unlink()
    assert [status_of("seq-cls", **given, dry_run=True) for _ in range(2)] == [0, 0]
    assert [*given["output_dir"].iterdir()] == [plan]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    "name",
    ["out/report.json", "out/framework.log", "out/best/model.onnx", "out/auto/1/int8.onnx", "export/config.json"],
)
def test_overwriting_refuses_a_file_that_no_run_wrote_before_it_removes_any(given, tmp_path, capsys, name, dry_run):
    earlier = ["best/config.json", "auto/0/int8.onnx"]
    for file in (tmp_path / name, *(given["output_dir"] / own for own in earlier)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("kept")
    manifest = {"format_version": 1, "fingerprint": "another", "finished": False, "files": earlier}
    (given["output_dir"] / "manifest.json").write_text(json.dumps(manifest))
    before = contents(tmp_path)
    options = {"do_export": True, "do_compress": True, "export_model_dir": tmp_path / "export", "dry_run": dry_run}
    assert status_of("seq-cls", **given, **options, overwrite_output_dir=True) == 2
    assert f"already holds {name.split('/', 1)[1]}," in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "gpu"}, "needs a GPU"),
        ({"bf16": True}, "needs a GPU"),
        ({"output_dir": "a.tsv/out"}, "cannot write"),
    ],
)
def test_a_dry_run_checks_the_device_and_the_folder(given, tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paddle.is_compiled_with_cuda", lambda: False)
    assert status_of("seq-cls", **given | options, dry_run=True) == 2
    assert cause in capsys.readouterr().err


def test_the_next_run_removes_a_killed_runs_temporary_files_but_not_a_living_runs(given, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    (mine := temporary / "slimline-scratch-mine").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    code = "import tempfile, slimline.storage.scratch as s\n"
    code += "with s.scratch(): print(tempfile.mkdtemp(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", code], **pipes) as killed,
        subprocess.Popen([sys.executable, "-c", code], **pipes) as living,
    ):
        left, in_use = (Path(process.stdout.readline().strip()) for process in (killed, living))
        killed.kill()
        killed.wait()
        (given["output_dir"] / ".writing-abc").mkdir()
        (given["output_dir"] / ".writing-manifest.json").touch()
        assert left.is_dir()
        assert status_of("seq-cls", **given, do_eval=True) == 0
        assert in_use.is_dir() and not left.parent.exists()
        living.communicate("\n")
    assert [*temporary.iterdir()] == [mine]
    assert not [*given["output_dir"].glob(".writing*")]


@pytest.mark.parametrize("manifest", ['{"format_version": 1, "fi', '{"format_version": 1, "files": null}'])
def test_a_damaged_manifest_has_a_way_out(given, capsys, manifest):
    (given["output_dir"] / "manifest.json").write_text(manifest)
    assert status_of("seq-cls", **given) == 2
    assert "choose another folder, or empty this one" in capsys.readouterr().err


def test_a_cut_model_is_not_written_into_a_run(given, capsys):
    (given["output_dir"] / "manifest.json").write_text('{"format_version": 1, "files": ["report.json"]}')
    assert tool("cut_embeddings", *(word for name, value in given.items() for word in (f"--{name}", value))) == 2
    assert "holds a run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", lambda content: content.pop("id2label")),
        ("tokenizer.json", lambda content: content["model"]["vocab"].update(good=10**6)),
    ],
)
def test_a_served_folder_whose_files_do_not_fit_is_named(tmp_path, capsys, name, damage):
    best = shutil.copytree(STORED / "best", tmp_path / "best")
    damage(content := json.loads((best / name).read_text()))
    (best / name).write_text(json.dumps(content))
    assert tool("predict", best, "--text", "good") == 2
    assert "copy the whole folder again" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no full device")
def test_a_tokenizer_that_finds_no_room_raises_the_systems_error(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        write_tokenizer(tmp_path, Tokenizer.from_file(str(STORED / "best/tokenizer.json")))
