import json
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from jobs import assert_equal, constant_scorer, dev_batch, logits_of, make_data, write_sentiment
from runs import QUICK_GRID, compress
from tiny import tiny_model, write_checkpoint

from compression_core.models.model import set_training, weights_of
from compression_core.quantization.calibration import static_scales
from compression_core.quantization.fake_quant import MovingAverage, RecentRange, fake_quantize, pact_clip
from compression_core.quantization.qat import InputQuantizer
from compression_core.quantization.quantizable import QuantizableEncoder
from slimline.export.quantized_layers import apply_spec
from slimline.methods.ptq import smoothing_for
from slimline.methods.qat import QuantizationAwareLoss, qat
from slimline.storage.journal import Journal


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), head="TokenClassification")


def trained(model, scorer=constant_scorer, **options):
    data = make_data(model, **{"max_steps": 4, "learning_rate": 1e-3, "warmup_ratio": 0} | options)
    return qat(model, data, scorer, Journal())


def untrained(model, data):
    """Return the fake-quantised copy that `qat` starts from."""
    encoder = QuantizableEncoder(model)
    factors = smoothing_for(encoder, data)
    pact_start = static_scales(encoder, data.probe_batches, ["hist"], factors)["hist"]
    return QuantizationAwareLoss(model, data, factors, pact_start).quantized


def thresholds(observer, maxima):
    return [observer.update(largest) or observer.threshold for largest in maxima]


def test_the_moving_average_starts_at_the_first_batch():
    assert thresholds(MovingAverage(0.9), [2, 4, 1]) == pytest.approx([2, 3.052632, 2.295203], abs=1e-6)


def test_the_range_forgets_what_left_its_window():
    assert thresholds(RecentRange(2), [2, 4, 1, 1]) == [2, 4, 4, 1]


def test_evaluation_changes_no_observer():
    quantizer = InputQuantizer(MovingAverage(0.9), None)
    quantizer(paddle.full([2, 3], 2.0))
    set_training(quantizer, False)
    quantizer(paddle.full([2, 3], 9.0))
    assert quantizer.scale().threshold == 2


def test_the_gradient_passes_straight_through():
    values = paddle.to_tensor([-3.0, 0.3, 0.7], stop_gradient=False)
    threshold = paddle.to_tensor([1.0], stop_gradient=False)
    result = fake_quantize(values, threshold)
    result.sum().backward()
    assert_equal(result.numpy() * 127, [-128, 38, 89])
    assert values.grad.tolist() == [1, 1, 1]
    assert threshold.grad is None


def test_pact_gives_the_bound_the_gradient_of_what_it_clips():
    values = paddle.to_tensor([-3.0, 0.5, 2.0, 4.0], stop_gradient=False)
    bound = paddle.to_tensor([1.5], stop_gradient=False)
    result = pact_clip(values, bound)
    result.sum().backward()
    assert result.tolist() == [-1.5, 0.5, 1.5, 1.5]
    assert (values.grad.tolist(), bound.grad.tolist()) == ([0, 1, 0, 0], [1])


def test_training_moves_every_bound_and_the_export_keeps_within_them(model, tmp_path):
    starts = {name: bound.value for name, bound in untrained(model, make_data(model)).bounds.items()}
    result = trained(model)
    result.save(tmp_path)
    state = paddle.load(str(tmp_path / "best_quant.pdparams"), return_numpy=True)
    learnt = {name.split("encoder.")[1]: value.item() for name, value in state.items() if name.endswith("_bound")}
    assert len(starts) == 8 + 12
    assert all(abs(learnt[name] / start - 1) > 1e-4 for name, start in starts.items())
    for matmul, scale in result.spec.inputs.items():
        assert scale.threshold <= learnt[f"{matmul}.input_bound"] * (1 + 1e-6)
    for name, stored in result.spec.weights.items():
        assert np.abs(stored.dequantize()).max() <= learnt[f"{name}.weight_bound"] * (1 + 1e-6)
    assert not trained(model, use_pact=False).bounds


def test_each_observer_and_rate_gives_its_own_thresholds(model):
    def found(**options):
        return [scale.threshold for scale in trained(model, use_pact=False, **options).spec.inputs.values()]

    averaged, ranged = np.array(found()), np.array(found(activation_quantize_type="range_abs_max"))
    assert ranged.sum() > averaged.sum()
    assert found(activation_quantize_type="moving_average_abs_max") == list(averaged) != found(moving_rate=0.1)
    assert found(activation_quantize_type="abs_max") == [None] * 8


@pytest.mark.parametrize(
    "options",
    [{}, {"activation_quantize_type": "abs_max"}, {"weight_quantize_type": "abs_max"}],
)
def test_the_spec_rounds_as_training_did(model, options):
    data = make_data(model, **options)
    quantized = untrained(model, data)
    set_training(quantized.model.network, True)
    quantized.model.forward(dev_batch(data).inputs)
    exact, served = logits_of(data, model), apply_spec(quantized.float, quantized.spec())
    in_training, exported = logits_of(data, quantized.model), logits_of(data, served)
    assert np.abs(exported - in_training).mean() < 0.2 * np.abs(exact - in_training).mean()


def test_the_best_step_is_kept_and_the_callers_model_is_not_touched(model):
    before, scores = weights_of(model.network), iter([-1.0, -5.0])
    options = {"lr_scheduler_type": "constant", "save_steps": 2}
    kept = trained(model, lambda *_: SimpleNamespace(score=next(scores)), max_steps=3, **options)
    after_two = trained(model, max_steps=2, **options)
    assert kept.spec.inputs == after_two.spec.inputs
    assert not np.array_equal(kept.model.encoder.layers[0].linear1.weight, model.encoder.layers[0].linear1.weight)
    assert all(np.array_equal(value, before[name]) for name, value in weights_of(model.network).items())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return {
        "model_name_or_path": write_checkpoint(folder / "model"),
        "train_file": write_sentiment(folder / "train.tsv", 400),
        "dev_file": write_sentiment(folder / "dev.tsv", 100, seed=1),
    }


@pytest.mark.slow
def test_qat_alone_learns_from_the_labels(files, tmp_path):
    report = compress("seq-cls", tmp_path, strategy="qat", max_steps=80, learning_rate=3e-3, **files)
    scores = {candidate["name"]: candidate["score"] for candidate in report["candidates"]}
    assert scores["int8"] > 95 > 75 > scores["dynamic/int8"]
    assert any(name.endswith("input_threshold") for name in paddle.load(str(tmp_path / "best_quant.pdparams")))


@pytest.mark.slow
def test_qat_runs_for_each_width_and_beside_ptq(files, tmp_path):
    options = {"strategy": "dynabert+ptq+qat+embeddings", "width_mult_list": "3/4 1/2", "max_steps": 2}
    report = compress("seq-cls", tmp_path, input_dtype="int32", **options, **QUICK_GRID, **files)
    heads = {candidate["name"]: candidate["heads"] for candidate in report["candidates"]}
    for base, count in (("width_mult_0.75", 3), ("width_mult_0.5", 2)):
        assert (tmp_path / base / "best_quant.pdparams").is_file()
        for name in ("int8", "quant_emb", "mse8_1/int8", "mse8_1/quant_emb"):
            assert heads[f"{base}/{name}"] == [count, count]
    assert json.loads((tmp_path / "best/config.json").read_text())["input_dtype"] == "int32"
    assert "int32" in str(paddle.jit.load(str(tmp_path / "width_mult_0.5/int8"))._input_spec()[0].dtype).lower()
