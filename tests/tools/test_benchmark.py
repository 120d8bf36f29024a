"""`tools/benchmark.py` on a stored model."""

import json

from jobs import ROOT, sentences
from runs import tool


def test_without_labels_the_score_is_agreement_and_the_reference_has_none(tmp_path, capsys):
    best, text, result = ROOT / "tests/stored/1/best", tmp_path / "text.txt", tmp_path / "result.json"
    text.write_text("\n".join(sentences(20)))
    words = "--dev_file", text, "--no_baselines", "--rounds", 1, "--timing_tokens", 100, "--output_file", result
    assert tool("benchmark", best, best / "model.onnx", *words) == 0
    shown, saved = capsys.readouterr().out, json.loads(result.read_text())
    assert "agreement" in shown and "accuracy" not in shown
    assert [line.split()[1] for line in shown.splitlines() if line.startswith(str(best))] == ["reference", "100.00"]
    assert (saved["metric"], saved["agreement_metric"], saved["reference"]) == ("agreement", "accuracy", str(best))
    assert [model["score"] for model in saved["models"]] == [None, 100]


def test_openvino_is_refused_without_the_baselines(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("a good film")
    words = "--dev_file", tmp_path / "text.txt", "--no_baselines", "--openvino"
    assert tool("benchmark", ROOT / "tests/stored/1/best", *words) == 2
    assert "--openvino adds to the baselines" in capsys.readouterr().err
