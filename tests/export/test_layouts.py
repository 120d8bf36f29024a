"""What `onnx_format` and `embedding_quantize_type` put in the saved files."""

import json
from collections import Counter
from dataclasses import replace
from itertools import cycle

import numpy as np
import onnx
import paddle
import pytest
from jobs import assert_equal, dev_features, logits_of, make_data
from paddle.static import InputSpec
from tiny import tiny_model

from compression_core.quantization.embeddings import quantize_embeddings
from compression_core.quantization.spec import ActivationScale, QuantizationSpec, matmuls, quantize_tensor
from slimline.export.exporter import ModelExporter
from slimline.export.paddle_graph import executor_runner, jit_runner, predictor_runner, save_traced
from slimline.export.paddle_layouts import dequantize_weight, fake_quantize_input

SCALES = [
    ActivationScale(3.0),
    ActivationScale(2.0, zero_point=0),
    ActivationScale(2.5, zero_point=77),
    ActivationScale(2.0, zero_point=255),
    ActivationScale(None),
    ActivationScale(None, zero_point=21),
    ActivationScale(None, zero_point=140, max_scale=0.02),
]
FAKE_QUANTIZE = "fake_quantize_dequantize_moving_average_abs_max"


def operators(prefix):
    """Return the name and the output types of each operator in a saved graph."""
    block = json.loads(prefix.with_suffix(".json").read_text())["program"]["regions"][0]["blocks"][0]
    return [(op["#"].split(".")[-1], json.dumps(op["O"])) for op in block["ops"]]


def stored_arrays(prefix):
    return [tensor.numpy() for tensor in paddle.jit.load(str(prefix)).state_dict().values()]


def static_runners(prefix):
    return (
        predictor_runner(prefix, "float32", 1),
        jit_runner(prefix, "float32", ["x"]),
        executor_runner(prefix, "float32"),
    )


def save_function(function, prefix, shape):
    layer = paddle.nn.Linear(1, 1)  # a graph without weights has no .pdiparams
    save_traced(layer, lambda given: (*function(given["x"]), layer.bias + 0), [InputSpec(shape, name="x")], prefix)


@pytest.mark.parametrize("onnx_format", [True, False])
def test_every_scale_rounds_as_the_spec_says_eagerly_and_in_every_runtime(tmp_path, onnx_format):
    scales = [*SCALES, ActivationScale(0.0)]

    def rounded(values):
        return [fake_quantize_input(values, scale, onnx_format) for scale in scales]

    save_function(rounded, tmp_path / "graph", [None, None, 8])
    for runner in (lambda given: rounded(paddle.to_tensor(given["x"])), *static_runners(tmp_path / "graph")):
        for shape in ((1, 3, 8), (4, 9, 8)):
            values = 2 * np.random.default_rng(0).standard_normal(shape, np.float32)
            values[0, 1] = 0
            for scale, found in zip(scales, runner({"x": values}), strict=False):
                assert_equal(np.array(found), scale.fake_quantize(values.reshape(-1, 8)).reshape(shape))


@pytest.mark.parametrize("onnx_format", [True, False])
def test_ties_round_to_even_as_in_onnx(onnx_format):
    values = paddle.to_tensor([[0.5, 1.5, 2.5, -0.5, -2.5, -200, 200]])
    assert fake_quantize_input(values, ActivationScale(127.0), onnx_format).tolist() == [[0, 2, 2, 0, -2, -128, 127]]


@pytest.mark.parametrize("onnx_format", [True, False])
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("shape", [(6, 6), (1, 5), (5, 1)])
def test_weights_dequantize_along_any_axis(onnx_format, axis, shape):
    stored = quantize_tensor(np.random.default_rng(0).standard_normal(shape, np.float32), 63, axis)
    found = dequantize_weight(paddle.to_tensor(stored.codes), paddle.to_tensor(stored.scales), onnx_format)
    assert_equal(found.numpy(), stored.dequantize(), 1e-6)


def test_paddles_own_dequantize_linear_quantizes_which_is_why_it_is_not_used(tmp_path):
    def both(values):
        threshold, zero, zero_point = (paddle.full([1], value) for value in (12.7, 0.0, 50.0))
        settings = (zero_point, zero, zero, -1, 8, -128, 127, 0, True, False)
        pair = (paddle._C_ops.quantize_linear, paddle._C_ops.dequantize_linear)
        return [operator(values, threshold, *settings)[0] for operator in pair]

    save_function(both, tmp_path / "graph", [None])
    quantized, dequantized, _ = executor_runner(tmp_path / "graph", "float32")({"x": np.array([1, -3])})
    assert quantized.tolist() == [10, -30]  # the zero point is ignored
    assert dequantized.tolist() == [10, -30]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), head="TokenClassification")


@pytest.fixture(scope="module")
def exporter(model):
    data = make_data(model)
    return ModelExporter(model, data, dev_features(data))


def mixed_spec(model):
    """Return a spec with every kind of scale, scales per channel and per tensor, and biases of its own."""
    layers, linears = dict(model.encoder.named_sublayers()), matmuls(model.config)
    names = [name for group in linears.values() for name in group]
    weights = {
        name: quantize_tensor(layers[name].weight.numpy(), 63, axis) for name, axis in zip(names, cycle([0, None]))
    }
    biases = {name: layers[name].bias.numpy() + np.float32(0.3) for name in names[::3]}
    return QuantizationSpec(dict(zip(linears, cycle(SCALES))), weights, biases=biases)


def test_the_flag_changes_the_operators_and_nothing_else(exporter, tmp_path, monkeypatch):
    data, spec = exporter.data, mixed_spec(exporter.model)
    pairs, fake = tmp_path / "pairs", tmp_path / "fake"
    for prefix, onnx_format in ((pairs, True), (fake, False)):
        monkeypatch.setattr(exporter, "data", replace(data, options=replace(data.options, onnx_format=onnx_format)))
        served = logits_of(data, exporter.save(prefix, spec).runner)
        assert np.median(np.abs(logits_of(data, predictor_runner(prefix, "int64", 1)) - served)) < 1e-5
        matrices = [array for array in stored_arrays(prefix) if array.shape in ((32, 32), (32, 64), (64, 32))]
        assert {array.dtype for array in matrices} == {np.dtype(np.int8)}
        assert sorted(m.tobytes() for m in matrices) == sorted(w.codes.tobytes() for w in spec.weights.values())
    assert np.median(np.abs(logits_of(data, exporter.runner(replace(spec, biases={}))) - served)) > 1e-2
    for suffix in (".onnx", ".scales"):
        assert pairs.with_suffix(suffix).read_bytes() == fake.with_suffix(suffix).read_bytes()
    assert sorted(map(bytes, stored_arrays(pairs))) == sorted(map(bytes, stored_arrays(fake)))

    def quantizing(prefix):
        found = operators(prefix)
        names = (name for name, types in found if name.startswith("fake") or (name == "cast" and "t_i8" in types))
        return Counter(names)

    assert quantizing(pairs) == {"cast": 12}
    assert quantizing(fake) == {
        FAKE_QUANTIZE: 12,
        "fake_channel_wise_dequantize_max_abs": 6,
        "fake_dequantize_max_abs": 6,
    }


@pytest.mark.parametrize("kind", ["per_row", "log"])
def test_both_graphs_hold_embeddings_as_bytes_and_decode_only_fetched_rows(exporter, tmp_path, kind):
    model, data, prefix = exporter.model, exporter.data, tmp_path / "quant_emb"
    embeddings = quantize_embeddings(model, kind)
    decoded = model.copy()
    for name, embedding in embeddings.items():
        dict(decoded.network.named_sublayers())[name].weight.set_value(embedding.dequantize())
    saved = exporter.save(prefix, QuantizationSpec(embeddings=embeddings))
    assert_equal(logits_of(data, saved.runner), logits_of(data, decoded))
    assert np.abs(logits_of(data, decoded) - logits_of(data, model)).max() > 1e-3

    # In Paddle, the only value of an embedding matrix's shape is the stored one. In ONNX, only a lookup reads it.
    for embedding in embeddings.values():
        holders = [types for _, types in operators(prefix) if json.dumps(embedding.codes.shape) in types]
        assert len(holders) == 1
        assert "t_i8" in holders[0]
    graph = onnx.load(prefix.with_suffix(".onnx")).graph
    stored = [tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    assert [node.op_type for node in graph.node if set(node.input) & set(stored)] == ["Gather"] * len(embeddings)
