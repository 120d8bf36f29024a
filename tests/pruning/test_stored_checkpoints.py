"""Checkpoints with a routed FFN and with token pruning, as format 1 stored them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from jobs import ROOT, assert_equal, constant_scorer, dev_features, logits_of, make_data, sentences
from runs import QUICK_GRID, compress, status_of
from tiny import head_of

from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.pruning.surgery import keep_first_layers, keep_units
from compression_core.quantization.spec import QuantizationSpec
from slimline.export.exporter import ModelExporter
from slimline.methods.prune import prune_on_training_text
from slimline.methods.ptq import ptq
from slimline.methods.qat import qat
from slimline.storage.journal import Journal

STORED = ROOT / "tests/stored/1"
NAMES = ("routed_ffn", "token_pruning")


def opened(folder):
    source = open_source(str(folder))
    return load_model(source, head_of(source))


def exporter_of(model, **options):
    data = make_data(model, **options)
    return ModelExporter(model, data, dev_features(data))


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return opened(STORED / name)


@pytest.fixture(scope="module")
def exporter(model):
    return exporter_of(model, algo_list=("avg",), batch_size_list=(16,), max_logit_error=9)


@pytest.fixture(scope="module")
def stored_error(name):
    """A function that gives each logit's distance, in a runner, from the one that was stored."""
    stored = json.loads((STORED / f"{name}.json").read_text())
    inputs = {name: np.array(values) for name, values in stored["inputs"].items()}
    return lambda runner: np.abs(runner(inputs)[0][inputs["attention_mask"] > 0] - stored["logits"])


def test_it_opens_with_the_stored_logits_and_can_be_saved_again(name, model, stored_error, tmp_path):
    assert (model.config.forks, model.config.gates) == (((16, 0), ()) if name == "routed_ffn" else ((), (1,)))
    assert stored_error(model).max() < 1e-5
    save_checkpoint(model, tmp_path)
    assert stored_error(opened(tmp_path)).max() < 1e-5


@pytest.mark.parametrize("baseline", [True, False], ids=["baseline", "optimized"])
def test_its_graphs_give_the_stored_logits(exporter, stored_error, tmp_path, baseline):
    saved = exporter.save(tmp_path / "model", QuantizationSpec(), baseline=baseline)
    assert stored_error(saved.runner).max() < 1e-5
    assert max(saved.differences.values()) < 1e-4


def test_it_can_be_pruned(model, exporter, stored_error):
    pruned = prune_on_training_text(model, make_data(model, keep_flops=0.9))
    smaller = exporter_of(pruned)
    flops, before = (each.describe(QuantizationSpec())[0]["flops"] for each in (smaller, exporter))
    assert flops < before
    assert pruned.config.gates == model.config.gates
    assert np.median(stored_error(pruned)) < 0.3 * logits_of(exporter.data, model).std()
    assert_equal(stored_error(smaller.runner(QuantizationSpec())), stored_error(pruned))


def test_it_goes_through_ptq_with_dynamic_and_static_scales(exporter, stored_error, tmp_path):
    results = list(ptq(exporter, exporter.data))
    assert [result.spec.has_static_scales for result in results] == [False, True]
    for result in results:
        assert len(result.spec.inputs) == 8
        saved = exporter.save(tmp_path / "int8", result.spec, result.error)  # raises if the runtimes disagree
        assert 1e-4 < np.median(stored_error(saved.runner)) < 0.05


def test_it_goes_through_qat(model, stored_error, tmp_path):
    data = make_data(model, max_steps=2, learning_rate=1e-4, warmup_ratio=0)
    trained = qat(model, data, constant_scorer, Journal())
    assert trained.model.config == model.config
    assert not np.array_equal(trained.model.encoder.layers[0].linear1.weight, model.encoder.layers[0].linear1.weight)
    saved = exporter_of(trained.model).save(tmp_path / "int8", trained.spec, 0.05)
    assert 1e-4 < np.median(stored_error(saved.runner)) < 0.05


@pytest.mark.slow
def test_a_script_prunes_and_quantizes_it_and_reports_what_it_has(name, tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(sentences(200)))
    options = {"model_name_or_path": STORED / name, "train_file": text, "max_metric_drop": 99, **QUICK_GRID}
    report = compress("token-cls", tmp_path / "out", strategy="prune ptq", keep_flops=0.9, **options)
    original, last = report["original"], report["candidates"][-1]
    assert last["flops"] < original["flops"]
    if name == "routed_ffn":
        assert original["wide_neurons"] == [16, 0]
        assert "wide_tokens" in last
    else:
        assert original["tokens"][0] == last["tokens"][0] == 1 > last["tokens"][1]


@pytest.mark.parametrize("strategy", ["auto", "dynabert"])
def test_it_is_refused_as_a_teacher(name, tmp_path, capsys, strategy):
    (text := tmp_path / "text.txt").write_text("\n".join(sentences(40)))
    options = {"model_name_or_path": STORED / name, "train_file": text, "output_dir": tmp_path / "out"}
    assert status_of("token-cls", strategy=strategy, **options) == 2
    assert {"routed_ffn": "has routed FFNs", "token_pruning": "has token pruning"}[name] in capsys.readouterr().err


@pytest.mark.parametrize(("bias", "share", "branch"), [(1e6, 1, range(16)), (-1e6, 0, range(16, 20))])
def test_a_router_that_sends_every_token_one_way_is_that_branch_alone(bias, share, branch):
    model = opened(STORED / "routed_ffn")
    model.encoder.layers[0].fork.bias.set_value(np.float32([bias]))
    exporter, alone = exporter_of(model), keep_units(model, [range(2)] * 2, [branch, range(32)])
    assert_equal(logits_of(exporter.data, model), logits_of(exporter.data, alone))
    details, _ = exporter.describe(QuantizationSpec())
    assert (details["wide_neurons"], details["wide_tokens"]) == ([16, 0], [share, 0])


def test_pruning_a_routed_ffn_narrows_its_branches_or_ends_the_routing():
    model, heads = opened(STORED / "routed_ffn"), [range(2)] * 2
    for neurons, forks in ((range(10, 20), (6, 0)), (range(16), ()), (range(16, 20), ()), ([], ())):
        assert keep_units(model, heads, [neurons, range(32)]).config.forks == forks
    assert keep_first_layers(model, 1).config == replace(model.config, heads=(2,), neurons=(20,), forks=(16,))
