"""Two processes under Paddle's launcher, on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from jobs import sentences, write_sentiment
from runs import SCRIPTS, assert_same_models, compress, contents, flags
from tiny import write_checkpoint

pytestmark = pytest.mark.slow
TRAINING = {"max_steps": 6, "save_steps": 2, "learning_rate": 1e-3, "threads": 1, "adam_epsilon": 1e-5}


def launch(folder, script, *words, **options):
    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2", "--log_dir", "log"]
    command = [sys.executable, *launcher, script, *words, *flags(**options)]
    environment = os.environ | {"PADDLE_DISTRI_BACKEND": "gloo"}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def logs(folder):
    return [(folder / f"log/workerlog.{rank}").read_text() for rank in range(2)]


def processes_by_rank(folder):
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").resolve() == folder.resolve():
                ranks = re.findall(rb"PADDLE_TRAINER_ID=(\d)", (process / "environ").read_bytes())
                found |= {int(rank): int(process.name) for rank in ranks}
    return found


def finish(folder, task, **options):
    status = launch(folder, SCRIPTS[task], output_dir="two", **options).wait()
    assert status in (0, 3), logs(folder)
    report = json.loads((folder / "two/report.json").read_text())
    assert status == (3 if report["shortfall"] else 0)
    return report


@pytest.fixture
def given(tmp_path):
    files = {
        "train_file": write_sentiment(tmp_path / "train.tsv", 35),
        "dev_file": write_sentiment(tmp_path / "d.tsv", 30),
    }
    return {"model_name_or_path": write_checkpoint(tmp_path / "model"), **files, **TRAINING}


def test_two_processes_match_one_with_the_same_global_batch(tmp_path):
    """A tagger's losses are means over tokens, of which the two halves of a step have unequal numbers."""
    tagged = ["\n".join(f"{w} {'B-PER' if 'a' in w else 'O'}" for w in text.split()) for text in sentences(45)]
    (tmp_path / "data.txt").write_text("\n\n".join(tagged))
    model = write_checkpoint(tmp_path / "model", head=None)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0})
    )
    options = TRAINING | {"model_name_or_path": model, "train_file": tmp_path / "data.txt"}
    options |= {"strategy": "prune+dynabert+ptq", "keep_flops": 0.8, "algo_list": "avg", "batch_size_list": 4}
    options |= {"batch_num_list": 3, "bias_correction": True, "max_logit_error": 9, "save_steps": 100}
    one = compress("token-cls", tmp_path / "one", per_device_train_batch_size=12, **options)
    two = finish(tmp_path, "token-cls", per_device_train_batch_size=6, **options)
    assert two["hardware"]["processes"] == 2
    assert_same_models(two, one, tmp_path / "two", tmp_path / "one", tolerance=1e-3)
    scales = "keep_flops_0.8/width_mult_0.75/avg4_3/int8.scales"
    ours, theirs = (json.loads((tmp_path / run / scales).read_text())["inputs"] for run in ("two", "one"))
    assert [how["threshold"] for how in ours.values()] == pytest.approx([h["threshold"] for h in theirs.values()], 1e-3)
    first, second = logs(tmp_path)
    assert "The report is" in first
    assert " MB" not in second


def test_a_workers_death_ends_the_job_and_the_same_command_goes_on(given, tmp_path):
    """With dropout, and a last batch so short that one process has no part of it."""
    options = given | {"do_train": True, "strategy": "qat", "max_steps": 40, "save_steps": 14}
    options["per_device_train_batch_size"] = 4
    launcher, index = (
        launch(tmp_path, SCRIPTS["seq-cls"], output_dir="two", **options),
        tmp_path / "two/resume/index.json",
    )
    while launcher.poll() is None and not index.exists():
        time.sleep(0.002)
    workers = processes_by_rank(tmp_path)
    os.kill(workers[1], signal.SIGKILL)
    assert launcher.wait(60) != 0
    assert not processes_by_rank(tmp_path)
    assert not (tmp_path / "two/report.json").exists()

    two = finish(tmp_path, "seq-cls", **options)
    assert "fine-tuning: resuming after step" in logs(tmp_path)[0]
    one = compress("seq-cls", tmp_path / "one", gradient_accumulation_steps=2, **options)
    assert_same_models(two, one, tmp_path / "two", tmp_path / "one", tolerance=1e-4)


def test_a_search_shares_its_distillation_after_a_cut_of_the_vocabulary(given, tmp_path):
    student = write_checkpoint(tmp_path / "student", head=None, layers=1, hidden=16)
    options = {"time_budget": "5s", "prune_embeddings": True, "max_metric_drop": 80, "max_class_drop": 1}
    report = finish(tmp_path, "cascade", **given, **options, student=student)
    assert report["seconds"]["distillation"] > 0
    assert len(report["best"]["stages"]) == 2
    assert "libuv server" not in (tmp_path / "two/framework.log").read_text()  # it sometimes crashes at exit


def test_a_shortfall_is_the_launchers_status_and_a_finished_run_stays_as_it_is(given, tmp_path):
    options = given | {"output_dir": "two", "time_budget": "3s", "target_speedup": 1000}
    assert launch(tmp_path, SCRIPTS["seq-cls"], **options).wait() == 3, logs(tmp_path)
    before = contents(tmp_path / "two")
    assert tmp_path / "two/best/model.onnx" in before and not (tmp_path / "two/resume").exists()
    assert launch(tmp_path, SCRIPTS["seq-cls"], **options).wait() == 3, logs(tmp_path)
    assert "already finished" in logs(tmp_path)[0]
    assert not any("Traceback" in log for log in logs(tmp_path))
    assert contents(tmp_path / "two") == before


def test_the_trainer_compresses_under_the_launcher_and_every_process_gets_the_report(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import os, pathlib, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
        "from trainers import classifier_trainer\n"
        "own = pathlib.Path(os.environ['PADDLE_TRAINER_ID']); own.mkdir()\n"
        "report = classifier_trainer(own, output_dir='out', strategy='dynabert').compress()\n"
        "print('processes:', report['hardware']['processes'])\n"
    )
    assert launch(tmp_path, "script.py").wait() == 0, logs(tmp_path)
    assert all("processes: 2" in log for log in logs(tmp_path))
    assert (tmp_path / "out/best/model.onnx").exists()
