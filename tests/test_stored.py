"""What each format version stored must open in every later release. The folders in `stored/` never change."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs import ROOT, sentences, write_sentiment
from runs import compress, in_new_process, predict, status_of, tool
from tiny import write_checkpoint

from compression_core import InputError
from slimline.report.page import render_page
from slimline.storage.formats import FORMAT_VERSION, read_versioned

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request):
    return STORED / str(request.param)


@pytest.mark.parametrize("run", ["", "cascade"])
def test_best_gives_the_answers_that_it_gave(stored, run, capsys):
    stored /= run
    for text, expected in json.loads((stored / "answers.json").read_text()).items():
        assert predict(capsys, stored / "best", "--text", text) == [pytest.approx(expected, abs=1e-3)]


def test_the_checkpoint_is_the_model_that_the_report_describes_and_compresses_further(stored, tmp_path):
    described = read_versioned(stored / "report.json")["best"]
    options = {"model_name_or_path": stored / "checkpoint", "dev_file": write_sentiment(tmp_path / "dev.tsv", 20, 1)}
    original = compress("seq-cls", tmp_path / "out", strategy="embeddings", max_seq_length=32, **options)["original"]
    assert [original[key] for key in ("score", "heads", "neurons")] == [100, described["heads"], described["neurons"]]


@pytest.mark.parametrize("run", ["", "cascade"])
def test_the_report_can_be_shown(stored, run):
    report = read_versioned(stored / run / "report.json")
    assert f"{report['best']['speedup']:.2f}" in render_page(report)


def test_a_newer_version_of_each_is_refused_by_name(tmp_path, capsys):
    newer, name = (
        shutil.copytree(STORED / str(FORMAT_VERSION), tmp_path / "newer"),
        f"format_version {FORMAT_VERSION + 1}",
    )
    for file in (newer / "report.json", *newer.glob("*/config.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    data = write_sentiment(tmp_path / "dev.tsv", 20)
    assert tool("predict", newer / "best", "--text", "good") == 2
    assert (
        status_of("seq-cls", model_name_or_path=newer / "checkpoint", dev_file=data, output_dir=tmp_path / "out") == 2
    )
    assert capsys.readouterr().err.count(name) == 2
    with pytest.raises(InputError, match=name):
        read_versioned(newer / "report.json")


@pytest.mark.slow
def test_a_task_folder_that_was_copied_from_the_first_release_runs(tmp_path, capsys):
    command = "git archive 47fa1fa:tasks/intent_and_slots | tar -x -C"
    (task := tmp_path / "commands").mkdir()
    subprocess.run(f"{command} {task}", shell=True, cwd=ROOT, capture_output=True, check=False)
    if not (task / "compress_intent_slots.py").exists():
        pytest.skip("this checkout does not have the first release in its history")
    (split := tmp_path / "train").mkdir()
    texts = [f"{text} {'paris' if index % 2 else 'music'}" for index, text in enumerate(sentences(300))]
    tags = [" ".join("B-city" if word == "paris" else "O" for word in text.split()) for text in texts]
    for name, lines in ("seq.in", texts), ("seq.out", tags), ("label", ["Play", "Travel"] * 150):
        (split / name).write_text("\n".join(lines))
    options = {"model_name_or_path": write_checkpoint(tmp_path / "model", head=None), "train_file": split}
    options |= {"max_steps": 150, "learning_rate": 3e-3, "strategy": "prune+embeddings", "output_dir": "out"}

    result = in_new_process(task / "compress_intent_slots.py", cwd=tmp_path, **options)
    assert result.returncode in (0, 3), result.stderr
    (answer,) = predict(capsys, tmp_path / "out/best", "--task_folder", task, "--text", "we went to paris")
    assert answer["intent"] == "Travel" and len(answer["slots"]) == 1
