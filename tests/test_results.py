import json
from pathlib import Path

import pytest

from compression_core import InputError
from compression_core.results import OutputFolder


def files(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file() and p.suffix != ".json"}


def write(path, fingerprint, content, overwrite=False, names=("a", "b")):
    folder = OutputFolder(path, fingerprint, ["best"], overwrite)
    with folder.claimed(), folder.writing("best", as_a_whole=True) as staged:
        for name in names:
            (staged / name).write_text(content)


def test_a_failed_write_leaves_the_earlier_result_whole(tmp_path):
    write(tmp_path, "run", "old")
    folder = OutputFolder(tmp_path, "run", ["best"], False)
    with pytest.raises(OSError, match="full"), folder.claimed(), folder.writing("best", as_a_whole=True) as staged:
        (staged / "a").write_text("new")
        assert (tmp_path / "best" / "a").read_text() == "old"
        raise OSError("full")
    assert files(tmp_path) == {"best/a": "old", "best/b": "old"}


def test_the_same_run_replaces_its_folder_and_keeps_the_users_files(tmp_path):
    write(tmp_path, "run", "old")
    (tmp_path / "best" / "notes").write_text("mine")
    write(tmp_path, "run", "new")
    assert files(tmp_path) == {"best/a": "new", "best/b": "new", "best/notes": "mine"}


def test_another_runs_folder_is_refused_and_overwriting_removes_only_what_it_wrote(tmp_path):
    write(tmp_path, "first", "old")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        write(tmp_path, "second", "new")
    assert files(tmp_path)["best/a"] == "old"
    write(tmp_path, "second", "new", overwrite=True, names=["a"])
    assert files(tmp_path) == {"best/a": "new", "notes": "mine"}


def test_files_in_the_way_are_named(tmp_path):
    (tmp_path / "best").mkdir()
    with pytest.raises(InputError, match="already holds best"):
        write(tmp_path, "run", "new")


def test_a_manifest_cannot_remove_files_outside_its_folder(tmp_path):
    (tmp_path / "outside").write_text("mine")
    write(tmp_path / "out", "first", "old")
    manifest = {"format_version": 1, "fingerprint": "first", "files": ["../outside", str(tmp_path / "outside")]}
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(manifest))
    write(tmp_path / "out", "second", "new", overwrite=True)
    assert (tmp_path / "outside").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with OutputFolder(tmp_path, "run", [], False).claimed(), pytest.raises(InputError, match="in use"):
        write(tmp_path, "run", "new")


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format_version 99"):
        OutputFolder(Path(tmp_path), "run", [], True)
