import numpy as np
import pytest
from jobs import assert_equal, dev_features, logits_of, make_data
from tiny import tiny_model

from compression_core.quantization.adaround import adaround, starting_point
from compression_core.quantization.quantizable import Quantizable, QuantizableEncoder
from compression_core.quantization.rounding import quantize_weights
from compression_core.quantization.spec import QuantizedTensor, quantize_tensor
from slimline.export.exporter import ModelExporter
from slimline.export.quantized_layers import apply_spec
from slimline.methods.ptq import ptq, rounded_weights, smoothing_for


@pytest.fixture
def layer():
    """Inputs that are correlated and off centre, as a model's are, with a weight and a bias."""
    random = np.random.default_rng(0)
    inputs = random.standard_normal((2000, 12)) @ random.standard_normal((12, 48)) + random.standard_normal((2000, 48))
    return np.float32(inputs + 2), np.float32(random.standard_normal((48, 20))), np.float32(random.standard_normal(20))


class OneLayer(Quantizable):
    """A model of one linear layer, whose batches are that layer's inputs."""

    def __init__(self, weight, bias):
        self.matmuls, self.parameters = {"matmul": ("linear",)}, (weight, bias)

    def run(self, batches, observer):
        for rows in batches:
            observer("matmul", rows, np.array([len(rows)]))

    def weight_and_bias(self, linear):
        return self.parameters

    def follows_a_norm(self, matmul):
        return False


def rounded(layer, **settings):
    inputs, weight, bias = layer
    spec = quantize_weights(OneLayer(weight, bias), {}, np.array_split(inputs, 3), **settings)
    return spec.weights["linear"], spec.biases["linear"]


def test_adaround_starts_at_the_fraction():
    assert starting_point(np.array(0.3)) == pytest.approx(-0.693147, abs=1e-6)


def test_adaround_lets_two_errors_cancel():
    weight = np.float32([[0.45], [0.35]])
    nearest = QuantizedTensor(np.zeros((2, 1), np.int8), np.ones((1, 1), np.float32))
    learnt = adaround(weight, nearest, np.ones((2, 2), np.float32), 127)
    assert learnt.codes.ravel().tolist() == [1, 0]
    assert [(s.dequantize() - weight).sum() ** 2 for s in (nearest, learnt)] == pytest.approx([0.64, 0.04], abs=1e-6)


@pytest.mark.parametrize("per_channel", [True, False])
def test_adaround_goes_down_or_up_and_beats_nearest_on_new_rows(layer, per_channel):
    inputs, weight, bias = layer
    learnt, _ = rounded((inputs[:1000], weight, bias), use_adaround=True, per_channel=per_channel)
    nearest, _ = rounded(layer, per_channel=per_channel)
    assert np.isin(learnt.codes - np.floor(np.clip(weight / learnt.scales, -63, 63)), (0, 1)).all()
    assert np.abs(learnt.codes).max() <= 63
    ours, theirs = (np.square(inputs[1000:] @ (stored.dequantize() - weight)).sum() for stored in (learnt, nearest))
    assert ours < 0.7 * theirs


def test_adaround_keeps_nearest_where_that_is_best(layer):
    weight = layer[1]
    nearest = quantize_tensor(weight, 63, 0)
    assert np.array_equal(adaround(weight, nearest, np.eye(48, dtype=np.float32), 63).codes, nearest.codes)


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("use_adaround", [False, True])
def test_bias_correction_restores_each_channels_mean_and_spread(layer, axis, use_adaround):
    inputs, weight, bias = layer

    def shift(stored, new_bias):
        return np.abs(inputs.mean(0) @ (stored.dequantize() - weight) + new_bias - bias).max()

    options = {"per_channel": axis == 0, "use_adaround": use_adaround}
    corrected = rounded(layer, bias_correction=True, **options)
    assert shift(*corrected) < 1e-5 < 1e-2 < shift(*rounded(layer, **options))
    assert_equal(corrected[0].dequantize().std(axis=axis), weight.std(axis=axis))


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path, head="TokenClassification")


def test_adaround_lowers_a_models_summed_layer_error(model):
    encoder = QuantizableEncoder(model)

    def summed_error(**options):
        data, errors = make_data(model, rows=400, **options), []
        spec = rounded_weights(encoder, data, smoothing_for(encoder, data))

        def see(matmul, tokens, _):
            for name in encoder.matmuls[matmul]:
                found = tokens * spec.factors.get(matmul, 1) @ spec.weights[name].dequantize()
                errors.append(np.square(found - tokens @ encoder.weight_and_bias(name)[0]).sum())

        encoder.observe(data.probe_batches(), see)
        return sum(errors)

    assert summed_error(round_type="adaround") < 0.9 * summed_error()


def cell(model, **options):
    data = make_data(model, algo_list=("abs_max",), batch_size_list=(16,), max_logit_error=10.0, **options)
    return list(ptq(ModelExporter(model, data, dev_features(data)), data))[1]


def test_a_corrected_bias_reaches_the_model(model):
    plain, corrected = cell(model).spec, cell(model, bias_correction=True).spec
    assert not np.array_equal(plain.biases["layers.0.linear2"], corrected.biases["layers.0.linear2"])
    stored = apply_spec(model, corrected).encoder.layers[0].linear2.bias.numpy()
    assert np.array_equal(stored, corrected.biases["layers.0.linear2"])


def test_the_activation_types(model):
    kinds = (None, "range_abs_max", "moving_average_abs_max", "abs_max")
    default, ranged, averaged, dynamic = (cell(model, activation_quantize_type=k).spec.inputs for k in kinds)
    assert default == ranged == averaged
    assert all(scale.threshold for scale in default.values())
    assert [scale.threshold for scale in dynamic.values()] == [None] * 8


def test_the_layout_changes_no_threshold_or_weight(model):
    new, old = cell(model).spec, cell(model, onnx_format=False).spec
    assert new.inputs == old.inputs
    assert all(np.array_equal(new.weights[name].dequantize(), old.weights[name].dequantize()) for name in new.weights)


def test_smoothing_tames_a_norms_outlier(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification")
    block, data = model.encoder.layers[0], make_data(model)
    scale, weight = block.norm1.weight.numpy(), block.linear1.weight.numpy()
    scale[3], weight[3] = 60 * scale[3], weight[3] / 60
    block.norm1.weight.set_value(scale)
    block.linear1.weight.set_value(weight)
    tokens = np.random.default_rng(0).uniform(-1, 1, (200, 32)).astype(np.float32) * scale

    def error(spec):
        found = spec.inputs["layers.0.ffn_in"].fake_quantize(tokens * spec.factors.get("layers.0.ffn_in", 1))
        return np.square(found @ spec.weights["layers.0.linear1"].dequantize() - tokens @ weight).sum()

    smoothed, plain = cell(model).spec, cell(model, smooth_outliers=False).spec
    assert sorted(smoothed.factors) == ["layers.0.ffn_in", "layers.0.qkv", "layers.1.ffn_in", "layers.1.qkv"]
    assert not plain.factors
    assert error(smoothed) < 0.1 * error(plain)
    assert np.abs(logits_of(data, apply_spec(model, smoothed)) - logits_of(data, model)).mean() < 0.05
