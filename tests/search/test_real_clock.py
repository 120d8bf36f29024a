"""The search with its own timer. These hold on a machine of any speed."""

import functools
import json
import signal
import subprocess
import sys

import pytest
from runs import SCRIPTS, compress, flags, predict

pytestmark = pytest.mark.slow


def test_best_is_valid_while_it_runs_and_after_ctrl_c(trained, tmp_path, capsys):
    words = flags(**trained, strategy="auto", time_budget="1h", output_dir=tmp_path)
    restored = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    command = [sys.executable, SCRIPTS["seq-cls"], *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restored) as run:
        try:
            assert any(line.startswith("best/ is now") for line in run.stdout)
            run.send_signal(signal.SIGSTOP)
            seen = json.loads((tmp_path / "report.json").read_text())["best"]
            assert (tmp_path / "best/model.onnx").stat().st_size == seen["size_bytes"]
            run.send_signal(signal.SIGCONT)
            assert any(line.startswith("auto/2/") for line in run.stdout)  # so a model was profiled and pruned
            run.send_signal(signal.SIGINT)
            run.communicate(timeout=120)
        finally:
            run.kill()
    report = json.loads((tmp_path / "report.json").read_text())
    assert run.returncode == (3 if report["shortfall"] else 0)  # a tiny model may be slower in INT8
    assert "interrupted" in report["search"]["outcome"]
    assert predict(capsys, tmp_path, "--text", "the film was dull")[0]["label"] == "negative"


def test_a_resumed_search_has_only_the_time_that_was_left(trained, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("slimline.search.steps.Steps.profile", interrupt)
    options = trained | {"strategy": "auto", "time_budget": "1h"}
    compress("seq-cls", tmp_path, **options)
    index = tmp_path / "resume/index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"elapsed": 3600}))
    report = compress("seq-cls", tmp_path, **options)
    assert report["search"]["seconds"] > 3600
    assert "no time was left" in report["search"]["outcome"]
