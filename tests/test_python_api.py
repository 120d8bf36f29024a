"""The package's public names, and `compress`."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny
from jobs import ROOT, write_sentiment
from trainers import QUICK

import slimline
from slimline import InputError


def test_importing_loads_no_framework():
    code = "import sys; from slimline import compress, InputError; print({'paddle', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(hasattr(slimline, name) for name in slimline.__all__)
    assert not hasattr(slimline, "Compressor")


@pytest.fixture
def files(tmp_path):
    return {
        "model_name_or_path": tiny.write_checkpoint(tmp_path / "model"),
        "train_file": write_sentiment(tmp_path / "train.tsv", 24),
        "dev_file": write_sentiment(tmp_path / "dev.tsv", 12, seed=1),
        "output_dir": tmp_path / "out",
    }


def test_compress_returns_the_report(files):
    report = slimline.compress("seq-cls", **files, **QUICK, strategy="embeddings")
    saved = json.loads((files["output_dir"] / "report.json").read_text())
    assert saved == json.loads(json.dumps(report))
    assert report["best"]["name"] == "quant_emb"


def test_a_task_is_named_by_its_folder_or_its_path(files, tmp_path):
    own = shutil.copytree(ROOT / "tasks" / "sequence_classification", tmp_path / "my_task")
    names = {"sequence_classification": "sequence_classification", own: "my_task"}
    for task, name in (names | {str(own / "compress_seq_cls.py"): "my_task"}).items():
        assert slimline.compress(task, **files, dry_run=True)["task"] == name


def test_bad_input_to_compress(files, tmp_path):
    with pytest.raises(InputError, match="did you mean seq-cls"):
        slimline.compress("seq_cls", **files)
    with pytest.raises(InputError, match=r"0 compress_\*.py scripts"):
        slimline.compress(tmp_path, **files)
    with pytest.raises(InputError, match="did you mean max_steps"):
        slimline.compress("qa", **files, max_step=3)
