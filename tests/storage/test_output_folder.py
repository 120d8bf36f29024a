"""Atomic writes, the manifest and the lock."""

import errno
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from compression_core import InputError
from compression_core.errors import WriteError
from slimline.storage.output_folder import OutputFolder, write_files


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


def test_a_full_disk_is_named_and_keeps_the_earlier_result(tmp_path):
    write(tmp_path, "run", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
        with pytest.raises(WriteError, match=r"best: cannot write there \(File too large\).*same command"):
            write(tmp_path, "run", "x" * (1 << 25))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == {"best/a": "old", "best/b": "old"}


def test_what_a_library_raises_on_a_full_disk_is_put_down_to_that(tmp_path, monkeypatch):
    folder = OutputFolder(tmp_path, "run", [], False)
    with pytest.raises(RuntimeError), folder.writing():
        raise RuntimeError
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(WriteError, match="the disk is full"), folder.writing():
        raise RuntimeError


def test_at_no_moment_is_a_graph_beside_other_weights_or_none(tmp_path, monkeypatch):
    folder, move, seen = OutputFolder(tmp_path, "run", [], False), Path.replace, set()

    def watched(source, target):
        move(source, target)
        seen.add(tuple(f.read_text() if f.exists() else None for f in (tmp_path / "m.json", tmp_path / "m.pdiparams")))

    monkeypatch.setattr(Path, "replace", watched)
    for version in "12":
        with folder.writing() as staged:
            (staged / "m.json").write_text(version)
            (staged / "m.pdiparams").write_text(version)
    assert {pair for pair in seen if pair[0]} == {("1", "1"), ("2", "2")}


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
    assert json.loads((tmp_path / "manifest.json").read_text())["files"] == ["best/a"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_files_in_the_way_are_named(tmp_path, overwrite):
    (tmp_path / "best").mkdir()
    with pytest.raises(InputError, match="already holds best"):
        write(tmp_path, "run", "new", overwrite)


def test_a_file_that_turns_up_during_the_run_is_not_written_over(tmp_path):
    write(tmp_path, "run", "old", names=["a"])
    (tmp_path / "best/b").write_text("mine")
    with pytest.raises(InputError, match="already holds best/b"):
        write(tmp_path, "run", "new", overwrite=True)
    assert files(tmp_path) == {"best/a": "old", "best/b": "mine"}


def test_a_manifest_cannot_remove_files_outside_its_folder(tmp_path):
    (tmp_path / "outside").write_text("mine")
    write(tmp_path / "out", "first", "old")
    listed = ["best/a", "best/b", "../outside", str(tmp_path / "outside")]
    manifest = {"format_version": 1, "fingerprint": "first", "files": listed}
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(manifest))
    write(tmp_path / "out", "second", "new", overwrite=True)
    assert (tmp_path / "outside").read_text() == "mine"


def test_a_second_run_is_refused_until_the_first_is_killed_and_the_lock_leaves_no_file(tmp_path):
    code = "import pathlib, sys; from slimline.storage.output_folder import OutputFolder\n"
    code += "with OutputFolder(pathlib.Path(sys.argv[1]), 'run', [], False).claimed(): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"\n"
        for _ in range(2):  # a refused run does not break the lock
            with pytest.raises(InputError, match="in use by another run"):
                write(tmp_path, "run", "new")
        run.kill()
    assert not [*tmp_path.iterdir()]
    write(tmp_path, "run", "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "manifest.json"]


def test_a_file_system_without_locks_can_be_written_to(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    write(tmp_path, "run", "new")
    assert files(tmp_path) == {"best/a": "new", "best/b": "new"}


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format_version 99"):
        OutputFolder(Path(tmp_path), "run", [], True)


def test_a_folder_with_subfolders_is_replaced_whole_and_keeps_the_users_files(tmp_path):
    folder = OutputFolder(tmp_path, "run", ["best"], False)
    for files in {"a/one": b"old", "b/two": b"old", "c/three": b"old"}, {"a/one": b"new"}:
        with folder.writing("best", as_a_whole=True) as staged:
            write_files(staged, files)
        if len(files) > 1:
            (tmp_path / "best/b/mine").write_bytes(b"mine")
    found = {
        str(path.relative_to(tmp_path)): path.is_file() and path.read_bytes() for path in tmp_path.glob("best/**/*")
    }
    assert found == {"best/a": False, "best/a/one": b"new", "best/b": False, "best/b/mine": b"mine"}
