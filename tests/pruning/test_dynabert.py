from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import OUTPUTS, assert_equal, constant_scorer, dev_batch, logits_of, make_data
from tiny import tiny_model

from compression_core.distillation import distillation_loss
from compression_core.models.encoder import Encoder
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import hooked, weights_of
from compression_core.pruning.activations import cache_activations
from compression_core.pruning.ofa import elastic
from compression_core.pruning.surgery import at_width, config_at_width, keep_units
from slimline.methods.dynabert import by_importance, dynabert
from slimline.storage.journal import Journal

HALF = Fraction(1, 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(model):
    return make_data(model)


def masked_logits(model, data, heads, neurons):
    """Return the full model's logits with every unit but these switched off."""
    mask = paddle.to_tensor(np.float32([np.isin(range(4), kept) for kept in heads]))
    hooks = {
        f"layers.{index}.linear1": lambda _, out, kept=kept: (
            out * paddle.to_tensor(np.float32(np.isin(range(64), kept)))
        )
        for index, kept in enumerate(neurons)
    }
    with model.encoder_arguments(head_mask=mask), hooked(model.encoder, hooks):
        return logits_of(data, model)


def test_width_one_is_the_original(model, data):
    expected = logits_of(data, model)
    with elastic(model, Fraction(1)):
        assert_equal(logits_of(data, model), expected)


@pytest.mark.parametrize(("width", "heads", "neurons"), [(HALF, 2, 32), (Fraction(7, 10), 2, 44)])
def test_a_width_equals_the_masked_model_and_the_sliced_one(model, data, width, heads, neurons):
    with elastic(model, width):
        found = logits_of(data, model)
    assert_equal(found, masked_logits(model, data, [range(heads)] * 2, [range(neurons)] * 2))
    assert_equal(found, logits_of(data, at_width(model, width)))
    assert np.abs(found - logits_of(data, model)).max() > 0.01


@given(*(st.lists(st.lists(st.integers(0, n - 1), unique=True), min_size=2, max_size=2) for n in (4, 64)))
def test_any_surgery_equals_masking_even_down_to_nothing(model, data, heads, neurons):
    assert_equal(logits_of(data, keep_units(model, heads, neurons)), masked_logits(model, data, heads, neurons))


def test_one_head_mask_serves_every_layer(model, data):
    with model.encoder_arguments(head_mask=paddle.to_tensor([1.0, 0.0, 1.0, 0.0])):
        found = logits_of(data, model)
    assert_equal(found, logits_of(data, keep_units(model, [[0, 2]] * 2, [range(64)] * 2)))


def test_gradients_stay_inside_the_slice(model, data):
    student = model.copy()
    with elastic(student, HALF):
        student.forward(dev_batch(data).inputs)[0].square().sum().backward()
    block = student.encoder.layers[0]
    attention = block.self_attn
    for slope in (attention.q_proj.weight.grad.T, attention.out_proj.weight.grad, block.linear2.weight.grad):
        inside, outside = np.split(slope.numpy(), 2)
        assert inside.any()
        assert not outside.any()


def test_the_patches_are_undone_after_an_error(model):
    before = model.network.sublayers()
    with pytest.raises(ZeroDivisionError), elastic(model, HALF), model.tracing():
        raise ZeroDivisionError
    assert model.network.sublayers() == before
    assert "forward" not in vars(model.encoder)


@pytest.mark.parametrize(
    ("width", "heads", "neurons", "parameters"),
    [("1", 12, 1248, 1_172_184), ("3/4", 9, 936, 879_606), ("2/3", 8, 832, 782_080), ("0.7", 8, 873, None),
     ("0.05", 1, 62, None)],
)  # fmt: skip
def test_the_sizes_at_a_width(width, heads, neurons, parameters):
    config = config_at_width(EncoderConfig(312, 26, (12,), (1248,)), Fraction(width))
    assert (config.heads, config.neurons) == ((heads,), (neurons,))
    assert parameters in (None, sum(array.size for array in weights_of(Encoder(config)).values()))


@pytest.mark.slow
@pytest.mark.parametrize("head", OUTPUTS)
def test_distillation_brings_every_width_closer_to_the_teacher(tmp_path, head):
    model = tiny_model(tmp_path, head=head)
    training = {"max_steps": 60, "learning_rate": 2e-3, "per_device_train_batch_size": 48}
    data = make_data(model, rows=2000, width_mult_list=("3/4", "1/2"), **training)
    batch = dev_batch(data, slice(None))
    teacher_logits = model.at_every_position(batch.inputs)

    def divergence(student):  # not of raw logits, whose common shift no softmax sees
        found, least = (distillation_loss(each, data.task.outputs, batch, teacher_logits) for each in (student, model))
        return float(found - least)

    students = dynabert(model, data, constant_scorer, Journal())
    assert [student.config.heads for student in students] == [(3, 3), (2, 2)]
    ordered = by_importance(model, data)
    for width, student in zip(data.options.widths, students, strict=True):
        assert divergence(student) < 0.8**2 * divergence(at_width(ordered, width))
        assert not any(parameter.stop_gradient for parameter in student.network.parameters())


def test_each_width_keeps_its_own_best_weights_and_the_teacher_runs_once_a_step(model, monkeypatch):
    monkeypatch.setattr("slimline.methods.dynabert.cache_activations", lambda m, b: cache_activations(m.copy(), b))
    data = make_data(model, width_mult_list=("3/4", "1/2"), max_steps=2, save_steps=1, warmup_ratio=0)
    seen, scores, taught = [], iter([-1, -9, -2, -8]), []

    def scorer(student, size):
        seen.append(student)
        return SimpleNamespace(score=next(scores))

    teacher = model.copy()
    teacher.network.register_forward_pre_hook(lambda layer, _: taught.append(layer) and None)
    wide, narrow = dynabert(teacher, data, scorer, Journal())
    for kept, (right, wrong) in (wide, seen[0::2]), (narrow, seen[3:0:-2]):
        assert np.array_equal(logits_of(data, kept), logits_of(data, right))
        assert not np.array_equal(logits_of(data, kept), logits_of(data, wrong))
    assert sum(layer is teacher.network for layer in taught) == 2
