import numpy as np
import pytest
from jobs import dev_features, make_data
from tiny import tiny_model

from compression_core.quantization.calibration import dynamic_scales, static_scales
from compression_core.quantization.quantizable import QuantizableEncoder
from compression_core.quantization.sensitivity import estimate_sensitivities
from compression_core.quantization.thresholds import THRESHOLDS
from slimline.evaluation.logits import by_output
from slimline.export.exporter import ModelExporter
from slimline.export.quantized_layers import apply_spec
from slimline.methods.ptq import ptq, rounded_weights, smoothing_for, tolerated_error

GRID = {"algo_list": ("abs_max",), "batch_size_list": (16,)}


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path, head="TokenClassification")


def specs(model, **options):
    data = make_data(model, **options)
    return {result.name: result for result in ptq(ModelExporter(model, data, dev_features(data)), data)}


def plant_outlier(model, size):
    """Make one neuron always huge and unread: harmless in float, and ruinous for its layer's scale."""
    block = model.encoder.layers[1]
    bias, weight = block.linear1.bias.numpy(), block.linear2.weight.numpy()
    bias[0], weight[0] = size, 0
    block.linear1.bias.set_value(bias)
    block.linear2.weight.set_value(weight)


def test_calibration_ignores_padding_and_batching(model):
    data = make_data(model)

    def thresholds(size):
        batches = [batch for _, batch in data.signature.sorted_batches(dev_features(data), size)]
        found = static_scales(QuantizableEncoder(model), lambda: batches, list(THRESHOLDS))
        return [scale.threshold for scales in found.values() for scale in scales.values()]

    assert thresholds(16) == pytest.approx(thresholds(1), rel=1e-4)


def test_calibration_draws_the_same_training_rows_and_keeps_a_short_batch(model):
    data = make_data(model, rows=10)
    assert [len(batch.inputs["input_ids"]) for batch in data.calibration_batches(4, 0)] == [4, 4, 2]
    (first,), (again,) = data.calibration_batches(4, 1), data.calibration_batches(4, 1)
    (other,) = make_data(model, rows=10, seed=1).calibration_batches(4, 1)
    assert np.array_equal(first.inputs["input_ids"], again.inputs["input_ids"])
    assert not np.array_equal(first.inputs["input_ids"], other.inputs["input_ids"])


def test_every_cell_gives_a_spec_with_thresholds_of_its_own(model):
    results = specs(model, max_logit_error=10.0)
    assert list(results) == ["dynamic", "mse4_1", "mse8_1", "mse16_1", "KL4_1", "KL8_1", "KL16_1"]
    thresholds = [tuple(scale.threshold for scale in result.spec.inputs.values()) for result in results.values()]
    assert thresholds[0] == (None,) * 8
    assert len(set(thresholds)) == 7
    assert not any(None in cell for cell in thresholds[1:])


def test_a_matmul_that_int8_hurts_stays_float(model):
    plant_outlier(model, 3000)
    for result in specs(model, max_logit_error=0.1, **GRID).values():
        assert len(result.spec.inputs) == 7
        assert "layers.1.ffn_out" not in result.spec.inputs
        assert "layers.1.linear2" not in result.spec.weights
        assert result.error <= 0.1
    assert specs(model, max_logit_error=10.0, **GRID)["dynamic"].error > 0.1


def test_a_matmul_that_only_a_static_scale_hurts_takes_dynamic_scales(model):
    plant_outlier(model, 40)
    results = specs(model, max_logit_error=0.09, **GRID)
    inputs = results["abs_max16_1"].spec.inputs
    assert len(inputs) == 8
    assert inputs["layers.1.ffn_out"].threshold is None
    assert any(scale.threshold for scale in inputs.values())


@pytest.mark.parametrize(
    ("options", "largest", "scales"),
    [({}, 63, 64), ({"weight_quantize_type": "abs_max"}, 63, 1)],
)
def test_the_weight_options(model, options, largest, scales):
    stored = specs(model, max_logit_error=10.0, **GRID, **options)["dynamic"].spec.weights["layers.0.linear1"]
    assert (np.abs(stored.codes).max(), stored.scales.size) == (largest, scales)


def test_the_estimated_sensitivity_of_a_matmul_is_near_the_measured_one(model):
    data = make_data(model, rows=200)
    features = data.training_sample("test", tokens=2000, least=1)
    batches = [batch for _, batch in data.signature.sorted_batches(features, 8)]
    encoder = QuantizableEncoder(model)
    spec = rounded_weights(encoder, data, smoothing_for(encoder, data))
    scales = dynamic_scales(encoder, batches, spec.factors)
    sensitivities = estimate_sensitivities(model, data.task.outputs, batches, spec, [scales])
    (expected,) = by_output(data.signature.run(model, features, 32), data.task.outputs)
    for matmul, scale in scales.items():
        alone = apply_spec(model, spec.restricted_to({matmul: scale}, encoder.matmuls))
        (found,) = by_output(data.signature.run(alone, features, 32), data.task.outputs)
        assert 0.5 < sensitivities[matmul, scale] / np.square(found - expected).sum() < 2


def test_the_tolerance_follows_the_floor(model):
    default, loose = (tolerated_error(make_data(model, **options)) for options in ({}, {"max_metric_drop": 4.0}))
    assert loose == 2 * default


def test_an_answers_positions_tolerate_twice_the_error_of_a_class(model, tmp_path):
    question_answering = tiny_model(tmp_path / "qa", head="QuestionAnswering")
    assert tolerated_error(make_data(question_answering)) == 2 * tolerated_error(make_data(model))
