"""The core, called as a notebook would call it."""

import re

import numpy as np
import pytest
from jobs import ROOT, sentences
from tiny import published, tiny_model, write_checkpoint

from compression_core import InputError
from compression_core.batches import text_batches
from compression_core.models.model import weights_of
from compression_core.pruning.pruner import prune
from compression_core.quantization.ptq import quantize
from slimline.export.onnx_graph import save_onnx
from slimline.runtime.session import OnnxRunner

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def run_the_page(tmp_path, monkeypatch, model):
    """Return the page's names, and the logits of its model, of the pruned one and of the saved file."""
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/primitives.md").read_text(), re.S)
    (tmp_path / "tasks").symlink_to(ROOT / "tasks")
    monkeypatch.chdir(tmp_path)
    exec(code.replace(MODEL, str(model)), names := {})
    runners = names["model"], names["pruned"], OnnxRunner(tmp_path / "pruned.onnx", 1)
    return names, [np.vstack([runner(batch.inputs)[0] for batch in names["batches"][::5]]) for runner in runners]


def test_the_page_prunes_and_quantises(tmp_path, monkeypatch):
    names, (original, pruned, served) = run_the_page(tmp_path, monkeypatch, write_checkpoint(tmp_path / "model"))
    before, after = (sum(map(np.size, weights_of(names[name].encoder).values())) for name in ("model", "pruned"))
    assert after < before
    assert np.corrcoef(original.ravel(), pruned.ravel())[0, 1] > 0.9
    assert 0 < np.abs(served - pruned).mean() < 0.05 * pruned.std()


@pytest.mark.slow
def test_the_page_keeps_a_real_models_predictions(tmp_path, monkeypatch):
    size = published(MODEL, weights=True).weight_files()[0].stat().st_size
    _, (original, _, served) = run_the_page(tmp_path, monkeypatch, MODEL)
    assert np.mean(original.argmax(axis=1) == served.argmax(axis=1)) > 0.93
    assert (tmp_path / "pruned.onnx").stat().st_size < size / 4


@pytest.mark.parametrize(("head", "algorithm"), [("TokenClassification", "mse"), ("QuestionAnswering", None)])
def test_other_heads_need_nothing_more_and_the_model_is_left_as_it_was(tmp_path, head, algorithm):
    model = tiny_model(tmp_path, "roberta", head)
    before, batches = weights_of(model.network), text_batches(model, [*sentences(60), "good " * 600])
    pruned = prune(model, batches, 0.5)
    spec = quantize(pruned, batches, algorithm)
    save_onnx(pruned, tmp_path / "model.onnx", spec)

    assert sum(pruned.config.heads) + sum(pruned.config.neurons) < 8 + 128
    assert spec.has_static_scales == bool(algorithm)
    assert all(np.array_equal(before[name], values) for name, values in weights_of(model.network).items())
    batch = batches[1]
    for found, wanted in zip(OnnxRunner(tmp_path / "model.onnx", 1)(batch.inputs), pruned(batch.inputs), strict=True):
        assert np.abs(found - wanted)[batch.real].mean() < 0.05 * wanted.std()


def test_wrong_arguments_are_named(tmp_path):
    model = tiny_model(tmp_path)
    batches = text_batches(model, sentences(8))
    for call, message in [
        (lambda: prune(model, batches, 50), "keep_flops is 50"),
        (lambda: prune(model, [], 0.5), "at least one batch"),
        (lambda: quantize(model, []), "at least one batch"),
        (lambda: quantize(model, batches, "msee"), "unknown calibration algorithm"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
