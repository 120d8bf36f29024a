"""Running other people's programs, from the environments that `environments.sh` makes."""

import json
import os
import subprocess
import sys

import pytest
from jobs import ROOT

VENV = ROOT / ".venv"


def environment(name):
    if not (VENV / name).is_dir():
        pytest.skip(f".venv/{name} is missing; tests/environments.sh makes it")
    return VENV / name


def python(name, *words, before=None, cwd=ROOT, given=None):
    """Return what an environment's Python prints; None is this one. The packages of `before` take precedence."""
    program = environment(name) / "bin/python" if name else sys.executable
    variables = os.environ | {"PYTHONPATH": str(environment(before))} if before else None
    result = subprocess.run([program, *words], input=given, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def hugging_face(*calls, version=4):
    """Return the result of each call, which is a function of `peer_scripts/hugging_face.py` and its arguments."""
    script, given = ROOT / "tests/peer_scripts/hugging_face.py", json.dumps(calls, default=str)
    printed = python("loaders", script, before="transformers5" if version == 5 else None, cwd=VENV, given=given)
    return json.loads(printed.splitlines()[-1])


def assert_pipeline_agrees(head, folder, examples, predictions):
    """Assert that Optimum's pipeline gives what `slimline predict` gave."""
    (results,) = hugging_face(["onnx_pipeline", folder, head, examples])
    assert_same_answers(head, results, predictions)


def assert_same_answers(head, results, predictions):
    for theirs, ours in zip(results, predictions, strict=True):
        if head == "TokenClassification":
            spans = [(entity["entity_group"], entity["start"], entity["end"]) for entity in theirs]
            assert spans == [(entity["type"], entity["start"], entity["end"]) for entity in ours["entities"]]
        else:
            assert theirs == pytest.approx(ours, abs=2e-3)
