"""The search's INT8 specs, on the graph that is served."""

from dataclasses import replace

import numpy as np
import pytest
from jobs import dev_features, logits_of, make_data
from tiny import tiny_model

from compression_core.pruning.surgery import keep_units
from compression_core.quantization.calibration import Ranges
from compression_core.quantization.smoothing import capping_factors
from compression_core.quantization.spec import ActivationScale, QuantizationSpec, quantize_tensor
from slimline.export.exporter import ModelExporter
from slimline.search.quantization import STATIC_ERROR, first_spec, spec_like

LOUD = "layers.1.ffn_out"


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path, head="TokenClassification")


def exporter_of(model, **options):
    data = make_data(model, rows=200, **options)
    return ModelExporter(model, data, dev_features(data)), data


def test_capping_a_neuron_that_fires_on_a_few_tokens_makes_a_static_scale_fine_again():
    random = np.random.default_rng(0)
    calm = np.maximum(random.normal(-1, 1, (4000, 512)), 0).astype(np.float32)
    tokens, weight = calm.copy(), random.normal(size=(512, 64)).astype(np.float32)
    tokens[::400, 7] = 60

    def ranges_of(values):
        ranges = Ranges()
        for part in np.split(values, 4):
            ranges.add(part)
        return ranges

    def error(factors):
        rounded = ranges_of(tokens).min_max_scale(factors).fake_quantize(tokens * factors)
        rounded_weight = quantize_tensor(weight / factors[:, None], 63, 0).dequantize()
        return np.square(rounded @ rounded_weight - tokens @ weight).mean()

    found = capping_factors({LOUD: ranges_of(tokens), "layers.0.ffn_out": ranges_of(calm)})
    assert list(found) == [LOUD]
    assert np.flatnonzero(found[LOUD] != 1).tolist() == [7]
    assert error(found[LOUD]) < error(np.ones(512, np.float32)) / 2


def test_every_scale_is_static_and_both_runtimes_agree_on_capped_neurons(model, tmp_path, monkeypatch):
    monkeypatch.setattr("compression_core.quantization.smoothing.CAP", 1)
    monkeypatch.setattr("compression_core.quantization.smoothing.WORTH_CAPPING", 1)
    exporter, data = exporter_of(model)
    found = first_spec(exporter, data, 0.1, static=True)
    assert [bool(scale.threshold) for scale in found.spec.inputs.values()] == [True] * 8
    assert found.spec.factors[LOUD].min() < 1
    saved, exact = exporter.save(tmp_path / "int8", found.spec, error=found.error), logits_of(data, model)
    assert 0 < np.std(logits_of(data, saved.runner) - exact) < 0.1 * exact.std()
    assert not first_spec(exporter, data, 0.1, static=False).spec.has_static_scales
    assert not first_spec(*exporter_of(model, smooth_outliers=False), 0.1, static=True).spec.factors


def test_an_error_that_the_user_set_holds_for_static_scales_too(model):
    least = first_spec(*exporter_of(model), 1.0, static=False).error
    assert first_spec(*exporter_of(model), 1.0, static=True).error > (asked := 1.1 * least)
    assert first_spec(*exporter_of(model, max_logit_error=asked), asked, static=True).error <= asked


def test_no_matmul_stays_float_for_an_error_that_static_scales_are_allowed(model):
    dynamic, static = (first_spec(*exporter_of(model), 1.0, static=static).error for static in (False, True))
    barely_missed = 0.99 * dynamic
    assert barely_missed < static < STATIC_ERROR * barely_missed
    found = first_spec(*exporter_of(model), barely_missed, static=True).spec
    assert [scale.is_static for scale in found.inputs.values()] == [True] * 8
    assert len(first_spec(*exporter_of(model), dynamic / 2, static=True).spec.inputs) < 8
    asked = exporter_of(model, max_logit_error=barely_missed)
    assert len(first_spec(*asked, barely_missed, static=True).spec.inputs) < 8


def test_a_pruned_model_has_scales_of_its_own_and_the_same_matmuls_fall_back(model):
    whole = first_spec(*exporter_of(model), 1.0, static=True).spec
    inputs = {name: how for name, how in whole.inputs.items() if name != "layers.0.qkv"} | {
        LOUD: ActivationScale(None, 20)
    }
    exporter, data = exporter_of(keep_units(model, [np.arange(4), np.arange(0)], [np.arange(8), np.arange(32)]))
    found = spec_like(exporter, data, replace(whole, inputs=inputs)).spec
    assert {*inputs} - {*found.inputs} == {"layers.1.qkv", "layers.1.attention_out"}
    assert "layers.0.qkv" not in found.inputs
    assert found.inputs[LOUD] == ActivationScale(None, 20)
    assert 0 < found.inputs["layers.0.ffn_out"].threshold < whole.inputs["layers.0.ffn_out"].threshold
    exact = logits_of(data, exporter.runner(QuantizationSpec()))
    assert np.std(logits_of(data, exporter.runner(found)) - exact) < 0.1 * exact.std()
