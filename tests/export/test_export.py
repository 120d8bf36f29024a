import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import paddle
import pytest
from jobs import assert_equal, dev_batch, dev_features, logits_of, make_data
from onnx import numpy_helper
from paddle.static import InputSpec
from tiny import tiny_model

from compression_core.errors import CheckError
from compression_core.models.model import weights_of
from compression_core.pruning.surgery import keep_units
from compression_core.quantization.embeddings import quantize_embeddings
from compression_core.quantization.spec import QuantizationSpec
from slimline.export import paddle_graph
from slimline.export.exporter import ModelExporter
from slimline.export.paddle_graph import executor_runner, jit_runner, predictor_runner, save_traced
from slimline.export.quantized_layers import apply_spec
from slimline.methods.ptq import ptq
from slimline.runtime.profile import milliseconds_by_operator
from slimline.runtime.session import OnnxRunner

HEADS = ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "ernie", "electra"]
PADDLE_RUNTIMES = {"paddle_inference": "predictor_runner", "jit_load": "jit_runner", "executor": "executor_runner"}


def exporter_of(model, **options):
    data = make_data(model, algo_list=("mse",), batch_size_list=(16,), max_logit_error=10.0, **options)
    return ModelExporter(model, data, dev_features(data))


def specs_of(exporter):
    results = ptq(exporter, exporter.data)
    return [replace(result.spec, embeddings=quantize_embeddings(exporter.model)) for result in results]


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    return exporter_of(tiny_model(tmp_path_factory.mktemp("model"), hidden=64, neurons=256))


@pytest.fixture(scope="module")
def specs(exporter):
    return specs_of(exporter)


@pytest.fixture(scope="module")
def saves(exporter, specs, tmp_path_factory):
    """The float model and each of the specs, as (spec, prefix, what `save` returned)."""
    folder = tmp_path_factory.mktemp("saved")
    prefixes = [folder / name for name in ("float", "dynamic", "static")]
    pairs = zip((QuantizationSpec(), *specs), prefixes, strict=True)
    return [(spec, prefix, exporter.save(prefix, spec)) for spec, prefix in pairs]


@pytest.mark.parametrize(
    ("family", "head"),
    [
        pytest.param(family, head, marks=() if row % len(HEADS) == column else pytest.mark.slow)
        for row, family in enumerate(FAMILIES)
        for column, head in enumerate(HEADS)
    ],
)
def test_every_family_and_head_exports_in_float_and_with_quantized_embeddings(tmp_path, family, head):
    model = tiny_model(tmp_path, family, head)
    exporter = exporter_of(model)
    expected = logits_of(exporter.data, model.at_every_position)
    assert_equal(logits_of(exporter.data, exporter.runner(QuantizationSpec())), expected)
    assert_equal(logits_of(exporter.data, exporter.writer.baseline().runner(1)), expected)
    saved = exporter.save(tmp_path / "model", QuantizationSpec(embeddings=quantize_embeddings(model)))
    assert 1e-4 < np.abs(logits_of(exporter.data, saved.runner) - expected).max() < 0.2
    onnx.checker.check_model(tmp_path / "model.onnx")


def test_every_runtime_reads_embeddings_in_mixed_precision(exporter, tmp_path, monkeypatch):
    monkeypatch.setattr("compression_core.quantization.embeddings.FREQUENT_TOKENS", 8)
    spec = QuantizationSpec(embeddings=quantize_embeddings(exporter.model, ids=np.arange(8)))
    expected = exporter.model.copy()
    for name, layer in expected.network.named_sublayers():
        if name in spec.embeddings:
            layer.weight.set_value(spec.embeddings[name].dequantize())
    saved = exporter.save(tmp_path / "model", spec)
    assert exporter.describe(spec)[0]["int4_embeddings"]
    for runner in saved.runner, predictor_runner(tmp_path / "model", "int64", 1):
        assert_equal(logits_of(exporter.data, runner), logits_of(exporter.data, expected))


@pytest.mark.parametrize("dtype", [pytest.param("int64", marks=pytest.mark.slow), "int32"])
def test_all_runtimes_agree_and_bind_inputs_by_name(tmp_path, dtype):
    model = tiny_model(tmp_path, "distilbert")
    exporter, prefix = exporter_of(model, input_dtype=dtype), tmp_path / "model"
    exporter.save(prefix, QuantizationSpec())
    onnx_runner, names = OnnxRunner(tmp_path / "model.onnx", 1), ("input_ids", "attention_mask")
    runners = (
        onnx_runner,
        predictor_runner(prefix, dtype, 1),
        jit_runner(prefix, dtype, names),
        executor_runner(prefix, dtype),
    )
    for runner in runners:
        assert_equal(logits_of(exporter.data, runner, 7), logits_of(exporter.data, model))
    assert [(given.name, given.type, given.shape) for given in onnx_runner.session.get_inputs()] == [
        (name, f"tensor({dtype})", ["batch", "length"]) for name in names
    ]
    assert [(given.name, given.shape) for given in onnx_runner.session.get_outputs()] == [("logits", ["batch", 2])]
    predictor = paddle.inference.create_predictor(paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams"))
    assert tuple(predictor.get_input_names()) == names


PRE_NORM = {"pre_norm": True, "activation": "gelu_tanh"}
EMPTY_FIRST_ATTENTION, EMPTY_LAST_ATTENTION = ([[], [1, 3]], [[5], []]), ([[2], []], [[], [1, 2, 7]])


@pytest.mark.parametrize(
    ("head", "units", "variant"),
    [
        (HEADS[0], EMPTY_FIRST_ATTENTION, PRE_NORM),
        (HEADS[1], EMPTY_LAST_ATTENTION, {}),
        pytest.param(HEADS[0], EMPTY_FIRST_ATTENTION, {}, marks=pytest.mark.slow),
        pytest.param(HEADS[0], EMPTY_LAST_ATTENTION, {}, marks=pytest.mark.slow),
        pytest.param(HEADS[0], EMPTY_LAST_ATTENTION, PRE_NORM, marks=pytest.mark.slow),
        pytest.param(HEADS[1], EMPTY_FIRST_ATTENTION, {}, marks=pytest.mark.slow),
        pytest.param(HEADS[1], EMPTY_FIRST_ATTENTION, PRE_NORM, marks=pytest.mark.slow),
        pytest.param(HEADS[1], EMPTY_LAST_ATTENTION, PRE_NORM, marks=pytest.mark.slow),
    ],
)
def test_uneven_and_empty_layers_export(tmp_path, head, units, variant):
    model = keep_units(tiny_model(tmp_path, head=head), *units)
    model = model.with_encoder(replace(model.config, **variant), weights_of(model.encoder))
    exporter = exporter_of(model)
    for spec, baseline in ((QuantizationSpec(), True), (QuantizationSpec(), False), (specs_of(exporter)[0], False)):
        saved = exporter.save(tmp_path / "model", spec, baseline=baseline)
        found, expected = (logits_of(exporter.data, runner) for runner in (saved.runner, apply_spec(model, spec)))
        assert np.median(np.abs(found - expected)) < 1e-5


def test_both_writers_compute_the_spec_and_store_integers(exporter, saves):
    data, float_prefix = exporter.data, saves[0][1]
    for spec, prefix, saved in saves[1:]:
        expected = logits_of(data, apply_spec(exporter.model, spec))
        assert np.median(np.abs(expected - logits_of(data, exporter.model))) > 1e-3
        for runner in (saved.runner, predictor_runner(prefix, "int64", 1)):
            assert np.median(np.abs(logits_of(data, runner) - expected)) < 1e-5
        for suffix in (".onnx", ".pdiparams"):
            assert prefix.with_suffix(suffix).stat().st_size < 0.4 * float_prefix.with_suffix(suffix).stat().st_size


def test_matmuls_run_on_integer_kernels_that_cannot_saturate(exporter, specs, tmp_path):
    for spec in specs:
        graph = onnx.load_from_string(exporter.writer.optimized(spec).serialised())
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
        weights = [constants[node.input[1]] for node in graph.graph.node if node.op_type == "MatMulIntegerToFloat"]
        assert len(weights) == 8
        # Without VNNI, two products of an unsigned and a signed byte are summed into 16 bits.
        assert all(w.dtype == np.int8 and 2 * 255 * np.abs(w.astype(int)).max() < 2**15 for w in weights)
        onnx.save(graph, tmp_path / "int8.onnx")
        kernels = milliseconds_by_operator(tmp_path / "int8.onnx", [dev_batch(exporter.data)], 1, tmp_path)
        assert "MatMulIntegerToFloat" in kernels
        assert not {"SkipLayerNormalization", "BiasGelu", "DequantizeLinear"} & kernels.keys()


def test_the_last_layer_computes_one_row_a_sequence_and_no_layer_sees_padding(exporter, specs, tmp_path):
    runner = OnnxRunner(exporter.writer.optimized(specs[1]).serialised(), 1, profile_to=tmp_path / "profile")
    inputs = dev_batch(exporter.data).inputs
    runner(inputs)
    events = json.loads((tmp_path / runner.session.end_profiling()).read_text())
    matmuls = [event["args"] for event in events if event["args"].get("op_name") == "MatMulIntegerToFloat"]
    rows = [matmul["input_type_shape"][0]["uint8"][0] for matmul in matmuls]
    assert rows == [inputs["attention_mask"].sum()] * 4 + [6] * 4


def test_int8_logits_do_not_depend_on_the_batch(exporter, specs):
    for spec in specs:
        alone, together = (logits_of(exporter.data, exporter.runner(spec), size) for size in (1, 16))
        assert np.quantile(np.abs(alone - together), 0.8) < 1e-5


def test_a_warm_up_call_of_zeros_runs(exporter, specs):
    zeros = {name: np.zeros((2, 8), np.int64) for name in exporter.data.signature.inputs}
    assert np.isfinite(exporter.runner(specs[0])(zeros)[0]).all()


def test_one_perturbed_weight_fails_the_check(exporter, tmp_path, monkeypatch):
    weight = exporter.writer.weights["layers.0.linear2.weight"].copy()
    weight[3, 3] += 0.05
    monkeypatch.setitem(exporter.writer.weights, "layers.0.linear2.weight", weight)
    with pytest.raises(CheckError, match="onnxruntime differs"):
        exporter.save(tmp_path / "model", QuantizationSpec(), onnx_only=True)


def test_a_model_that_magnifies_its_last_bits_still_exports(tmp_path):
    model = tiny_model(tmp_path)
    block = model.encoder.layers[0]
    into, bias, out = block.linear1.weight.numpy(), block.linear1.bias.numpy(), block.linear2.weight.numpy()
    into[:, 1], bias[:2], out[:2] = into[:, 0] * (1 + 1e-5), 0, 1e5 * np.stack([out[0], -out[0]])  # they all but cancel
    for parameter, values in ((block.linear1.weight, into), (block.linear1.bias, bias), (block.linear2.weight, out)):
        parameter.set_value(values)
    exporter = exporter_of(model)
    saved, parity = exporter.save(tmp_path / "model", QuantizationSpec()), exporter.parity
    with pytest.raises(CheckError, match="differs"):
        parity.check("it", saved.runner, parity.run(model))


def test_every_save_gives_the_largest_difference_by_each_runtime(exporter, saves):
    for spec, _, saved in saves:
        assert saved.differences.keys() == {*PADDLE_RUNTIMES, "onnxruntime"}
        found, expected = (np.array(exporter.parity.run(r)) for r in (saved.runner, apply_spec(exporter.model, spec)))
        assert saved.differences["onnxruntime"] == pytest.approx(np.abs(found - expected).max(), abs=1e-6)


@pytest.mark.parametrize(("runtime", "opener"), PADDLE_RUNTIMES.items())
def test_one_perturbed_weight_fails_each_paddle_runtime(exporter, tmp_path, monkeypatch, runtime, opener):
    perturbed = exporter.model.copy()
    weight = perturbed.encoder.layers[0].linear2.weight
    weight.set_value(weight.numpy() + 0.05 * (np.arange(weight.numel()) == 3).reshape(weight.shape).astype("float32"))
    paddle_graph.save_paddle_graph(perturbed, exporter.data.signature, "int64", tmp_path / "perturbed")
    real = getattr(paddle_graph, opener)
    monkeypatch.setattr(paddle_graph, opener, lambda _, *rest: real(tmp_path / "perturbed", *rest))
    with pytest.raises(CheckError, match=f"{runtime} differs"):
        exporter.save(tmp_path / "model", QuantizationSpec())


def test_the_executor_gives_its_weights_back(exporter, tmp_path, monkeypatch):
    paddle_graph.save_paddle_graph(exporter.model, exporter.data.signature, "int64", tmp_path / "model")
    scope = paddle.static.Scope()
    monkeypatch.setattr(paddle.static, "Scope", lambda: scope)
    runner, weights = executor_runner(tmp_path / "model", "int64"), set(scope.local_var_names())
    exporter.parity.run(runner)
    assert weights
    del runner
    assert not weights & set(scope.local_var_names())


def test_a_failed_trace_names_its_line_and_leaves_the_process_as_it_was(tmp_path):
    def broken(inputs):
        return (inputs["absent"],)

    with pytest.raises(Exception, match="in broken"):
        save_traced(paddle.nn.Linear(1, 1), broken, [InputSpec([None], name="x")], tmp_path / "model")
    assert not hasattr(sys, "tracebacklimit")
    assert paddle.in_dynamic_mode()


def test_a_wrong_integer_graph_or_number_of_outputs_fails_the_check(exporter, specs):
    spec = specs[0]
    expected = exporter.parity.run(apply_spec(exporter.model, spec))
    stored = spec.weights["layers.0.linear2"]
    wrong = replace(spec, weights={**spec.weights, "layers.0.linear2": replace(stored, scales=2 * stored.scales)})
    with pytest.raises(CheckError, match="differs"):
        exporter.parity.check("it", exporter.runner(wrong), expected, rounding_noise=0.1)
    with pytest.raises(CheckError, match="does not run"):
        exporter.parity.check("it", lambda inputs: exporter.model(inputs) * 2, expected)


def test_a_head_that_reads_more_than_it_declares_is_caught(tmp_path):
    model = tiny_model(tmp_path)
    model.network.bert.pooler.forward = lambda states: states[:, :2].mean(axis=1)
    with pytest.raises(CheckError, match="first position"):
        exporter_of(model).save(tmp_path / "model", QuantizationSpec(), baseline=True)
