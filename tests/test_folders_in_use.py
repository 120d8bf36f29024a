"""Output folders that already hold something, and stored files that are damaged."""

import json
import shutil
from pathlib import Path

import pytest
from jobs import write_sentiment
from runs import status_of, tool
from tiny import write_checkpoint
from tokenizers import Tokenizer

from compression_core.results import write_tokenizer

STORED = Path(__file__).parent / "stored/1"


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


def test_a_dry_run_replaces_its_own_plan_but_not_the_users(given):
    plan = given["output_dir"] / "plan.json"
    plan.write_text('{"mine": 1}')
    assert (status_of("seq-cls", **given, dry_run=True), plan.read_text()) == (2, '{"mine": 1}')
    assert status_of("seq-cls", **given, dry_run=True, overwrite_output_dir=True) == 0
    assert status_of("seq-cls", **given, dry_run=True) == 0


@pytest.mark.parametrize("manifest", ['{"format_version": 1, "fi', '{"format_version": 1, "files": null}'])
def test_a_damaged_manifest_has_a_way_out(given, capsys, manifest):
    (given["output_dir"] / "manifest.json").write_text(manifest)
    assert status_of("seq-cls", **given) == 2
    assert "delete it, and pass --overwrite_output_dir" in capsys.readouterr().err


def test_a_cut_model_is_not_written_into_a_run(given, capsys):
    (given["output_dir"] / "manifest.json").write_text("{}")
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
