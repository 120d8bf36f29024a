import numpy as np
import pytest
from jobs import assert_equal, logits_of, make_data
from tiny import tiny_model

from compression_core.options import Options
from compression_core.quantization.adaround import adaround, starting_point
from compression_core.quantization.calibration import observe
from compression_core.quantization.ptq import probe_batches, quantise, rounded_weights
from compression_core.quantization.rounding import Moments, round_weights
from compression_core.quantization.spec import QuantizedTensor, matmuls, quantize_tensor
from slimline.export.quantized_layers import apply_spec


@pytest.fixture
def layer():
    """Inputs that are correlated and off centre, as a model's are, with a weight and a bias."""
    random = np.random.default_rng(0)
    inputs = random.standard_normal((2000, 12)) @ random.standard_normal((12, 48)) + random.standard_normal((2000, 48))
    return np.float32(inputs + 2), np.float32(random.standard_normal((48, 20))), np.float32(random.standard_normal(20))


def rounded(layer, **options):
    inputs, weight, bias = layer
    moments = Moments(len(weight), with_gram=True)
    for rows in np.array_split(inputs, 3):
        moments.add(rows)
    return round_weights(weight, bias, moments, Options(output_dir="unused", **options))


def test_adaround_starts_at_the_fraction():
    assert starting_point(np.array(0.3)) == pytest.approx(-0.693147, abs=1e-6)


def test_adaround_lets_two_errors_cancel():
    weight = np.float32([[0.45], [0.35]])
    nearest = QuantizedTensor(np.zeros((2, 1), np.int8), np.ones((1, 1), np.float32))
    learnt = adaround(weight, nearest, np.ones((2, 2), np.float32), 127)
    assert learnt.codes.ravel().tolist() == [1, 0]
    assert [(s.decode() - weight).sum() ** 2 for s in (nearest, learnt)] == pytest.approx([0.64, 0.04], abs=1e-6)


@pytest.mark.parametrize("kind", ["channel_wise_abs_max", "abs_max"])
def test_adaround_goes_down_or_up_and_beats_nearest_on_new_rows(layer, kind):
    inputs, weight, bias = layer
    learnt, _ = rounded((inputs[:1000], weight, bias), round_type="adaround", weight_quantize_type=kind)
    nearest, _ = rounded(layer, weight_quantize_type=kind)
    assert np.isin(learnt.codes - np.floor(np.clip(weight / learnt.scales, -63, 63)), (0, 1)).all()
    assert np.abs(learnt.codes).max() <= 63
    ours, theirs = (np.square(inputs[1000:] @ (stored.decode() - weight)).sum() for stored in (learnt, nearest))
    assert ours < 0.7 * theirs


def test_adaround_keeps_nearest_where_that_is_best(layer):
    weight = layer[1]
    nearest = quantize_tensor(weight, 63, 0)
    assert np.array_equal(adaround(weight, nearest, np.eye(48, dtype=np.float32), 63).codes, nearest.codes)


@pytest.mark.parametrize(("kind", "axis"), [("channel_wise_abs_max", 0), ("abs_max", None)])
@pytest.mark.parametrize("round_type", ["round", "adaround"])
def test_bias_correction_restores_each_channels_mean_and_spread(layer, kind, axis, round_type):
    inputs, weight, bias = layer

    def shift(stored, new_bias):
        return np.abs(inputs.mean(0) @ (stored.decode() - weight) + new_bias - bias).max()

    options = {"weight_quantize_type": kind, "round_type": round_type}
    corrected = rounded(layer, bias_correction=True, **options)
    assert shift(*corrected) < 1e-5 < 1e-2 < shift(*rounded(layer, **options))
    assert_equal(corrected[0].decode().std(axis=axis), weight.std(axis=axis))


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path, head="TokenClassification")


def test_adaround_lowers_a_models_summed_layer_error(model):
    layers, linears = dict(model.encoder.named_sublayers()), matmuls(model.config)

    def summed_error(**options):
        data, errors = make_data(model, rows=400, **options), []
        spec = rounded_weights(model, data)

        def see(matmul, tokens, _):
            for name in linears[matmul]:
                found = tokens * spec.factors.get(matmul, 1) @ spec.weights[name].decode()
                errors.append(np.square(found - tokens @ layers[name].weight.numpy()).sum())

        observe(model, probe_batches(data), see)
        return sum(errors)

    assert summed_error(round_type="adaround") < 0.9 * summed_error()


def cell(model, **options):
    data = make_data(model, algo_list=("abs_max",), batch_size_list=(16,), max_logit_error=10.0, **options)
    return list(quantise(model, data, lambda spec: apply_spec(model, spec)))[1]


def test_a_corrected_bias_reaches_the_model(model):
    plain, corrected = cell(model).spec, cell(model, bias_correction=True).spec
    assert not np.array_equal(plain.biases["layers.0.linear2"], corrected.biases["layers.0.linear2"])
    stored = apply_spec(model, corrected).encoder.layers[0].linear2.bias.numpy()
    assert np.array_equal(stored, corrected.biases["layers.0.linear2"])


def test_the_activation_types(model):
    kinds = (None, "range_abs_max", "moving_average_abs_max", "abs_max")
    default, ranged, averaged, at_run_time = (cell(model, activation_quantize_type=k).spec.inputs for k in kinds)
    assert default == ranged == averaged
    assert all(scale.threshold for scale in default.values())
    assert [scale.threshold for scale in at_run_time.values()] == [None] * 8


def test_the_layout_changes_no_threshold_or_weight(model):
    new, old = cell(model).spec, cell(model, onnx_format=False).spec
    assert new.inputs == old.inputs
    assert all(np.array_equal(new.weights[name].decode(), old.weights[name].decode()) for name in new.weights)


def test_smoothing_tames_a_norms_outlier(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification")
    block, data = model.encoder.layers[0], make_data(model)
    scale, weight = block.norm1.weight.numpy(), block.linear1.weight.numpy()
    scale[3], weight[3] = 60 * scale[3], weight[3] / 60
    block.norm1.weight.set_value(scale)
    block.linear1.weight.set_value(weight)
    tokens = np.random.default_rng(0).uniform(-1, 1, (200, 32)).astype(np.float32) * scale

    def error(spec):
        found = spec.inputs["layers.0.ffn_in"].rounded(tokens * spec.factors.get("layers.0.ffn_in", 1))
        return np.square(found @ spec.weights["layers.0.linear1"].decode() - tokens @ weight).sum()

    smoothed, plain = cell(model).spec, cell(model, smooth_outliers=False).spec
    assert sorted(smoothed.factors) == ["layers.0.ffn_in", "layers.0.qkv", "layers.1.ffn_in", "layers.1.qkv"]
    assert not plain.factors
    assert error(smoothed) < 0.1 * error(plain)
    assert np.abs(logits_of(data, apply_spec(model, smoothed)) - logits_of(data, model)).mean() < 0.05
