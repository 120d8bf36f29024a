"""What `predict` says about its input, whatever the task."""

import gzip
import io
import json
import os
import sys
import threading
from types import SimpleNamespace

import pytest
import runs
from jobs import ROOT
from slimline.tools import predict


def test_undecodable_text_is_refused(tmp_path, capsys):
    assert predict.main([str(tmp_path), "--text", "fine", "--text", "who?", "caf\udce9"]) == 2
    assert "--text number 2 is not valid" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "noted"), [("a\n\n \nb\n", True), ("a\nb\n\n", False), ("a O\nb O\n\nc O\nd O\n", False)]
)
def test_blank_lines_between_examples_get_a_note(tmp_path, capsys, text, noted):
    (tmp_path / "a.txt").write_text(text)
    predict.note_blank_lines(tmp_path / "a.txt", 2)
    assert ("blank line(s)" in capsys.readouterr().err) == noted


BEST = ROOT / "tests/stored/1/best"
TEXTS = ["a good film, a great one", "it was dull"]
LINES = "\n".join(json.dumps({"text": text}) for text in TEXTS)


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.fixture
def expected(capsys):
    predictions = runs.predict(capsys, BEST, "--text", TEXTS[0], "--text", TEXTS[1])
    assert predictions[0] != predictions[1]
    return predictions


@pytest.mark.parametrize("words", [(), ("--file", "-")])
@pytest.mark.parametrize("content", ["\n".join(TEXTS).encode(), gzip.compress(LINES.encode())], ids=["text", "gzip"])
def test_standard_input(monkeypatch, capsys, expected, content, words):
    pipe(monkeypatch, content)
    assert runs.predict(capsys, BEST, *words) == expected


def test_several_files_and_a_pipe_are_predicted_in_order(tmp_path, capsys, expected):
    (tmp_path / "part-0.txt").write_text(TEXTS[1])
    (tmp_path / "part-1.tsv").write_text(f"id\ttext\n7\t{TEXTS[0]}\n")
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=(TEXTS[0],), daemon=True).start()
    predictions = runs.predict(capsys, BEST, "--file", tmp_path / "pipe", tmp_path / "part-*")
    assert [prediction["label"] for prediction in predictions] == [expected[index]["label"] for index in (0, 1, 0)]
    assert [prediction["score"] for prediction in predictions] == pytest.approx(
        [expected[n]["score"] for n in (0, 1, 0)], abs=0.01
    )


@pytest.mark.parametrize(("content", "said"), [(b"", " is empty"), (b"fine\ncaf\xe9\n", ", row 2: not valid UTF-8")])
def test_faults_in_standard_input_name_it(monkeypatch, capsys, content, said):
    pipe(monkeypatch, content)
    assert predict.main([str(BEST)]) == 2
    assert f"error: standard input{said}" in capsys.readouterr().err


def test_a_terminal_is_not_waited_on(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    assert predict.main([str(BEST)]) == 2
    assert "give --text or --file" in capsys.readouterr().err
