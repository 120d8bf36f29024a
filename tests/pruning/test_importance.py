import functools

import numpy as np
import paddle
import pytest
from jobs import assert_equal, dev_batch, logits_of, make_data
from tiny import tiny_model

from compression_core.distillation import task_loss
from compression_core.models.model import set_training
from compression_core.pruning.importance import measure_importance
from compression_core.pruning.surgery import head_columns, ranking
from slimline.methods.dynabert import by_importance


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path)


def measure(model, *rows):
    data = make_data(model)
    return measure_importance(model, [dev_batch(data, part) for part in rows], functools.partial(task_loss, data.task))


def flat(importance):
    return np.concatenate(importance.heads + importance.neurons)


def test_units_that_feed_nothing_score_zero(model):
    block = model.encoder.layers[0]
    for layer, rows in ((block.self_attn.out_proj, slice(8, 16)), (block.linear2, 5)):
        weight = layer.weight.numpy()
        weight[rows] = 0
        layer.weight.set_value(weight)
    importance = measure(model, slice(0, 6))
    assert np.flatnonzero(importance.heads[0] == 0).tolist() == [1]
    assert np.flatnonzero(importance.neurons[0] == 0).tolist() == [5]


def test_scores_ignore_batch_order_and_dropout_and_double_with_the_batches(model):
    first, second = slice(0, 4), slice(4, 9)
    once = flat(measure(model, first, second))
    set_training(model.network, True)
    assert_equal(flat(measure(model, second, first)), once)
    assert_equal(flat(measure(model, first, second, first, second)), 2 * once)
    assert all(parameter.grad is None for parameter in model.network.parameters())


def test_a_head_score_is_the_gradient_at_its_mask(model):
    data = make_data(model)
    batch = dev_batch(data)

    def loss(value):
        mask = np.ones((2, 4), np.float32)
        mask[1, 2] = value
        with model.encoder_arguments(head_mask=paddle.to_tensor(mask)):
            return float(task_loss(data.task, model.forward(batch.inputs), batch))

    slope = (loss(1.02) - loss(0.98)) / 0.04
    assert measure(model, slice(0, 6)).heads[1][2] == pytest.approx(abs(slope), rel=0.02)


def test_a_neuron_score_is_weights_times_their_gradients(model):
    data = make_data(model)
    batch, scores = dev_batch(data), measure(model, slice(0, 6)).neurons[0]
    task_loss(data.task, model.forward(batch.inputs), batch).backward()
    block = model.encoder.layers[0]
    w1, b1, w2 = ((p * p.grad).numpy() for p in (block.linear1.weight, block.linear1.bias, block.linear2.weight))
    assert_equal(scores, np.abs(w1.sum(axis=0) + b1) + np.abs(w2.sum(axis=1)))


def test_the_order_of_heads_and_their_columns():
    order = ranking(np.array([0.2, 0.1, 0.9, 0.2]))
    assert order.tolist() == [2, 0, 3, 1]
    assert head_columns(order, 2).tolist() == [4, 5, 0, 1, 6, 7, 2, 3]


@pytest.mark.parametrize("labelled", [True, False])
def test_reordering_moves_weights_and_keeps_the_logits(model, labelled):
    data = make_data(model, labelled=labelled)
    reordered = by_importance(model, data)
    assert_equal(logits_of(data, reordered), logits_of(data, model))
    assert not np.array_equal(reordered.encoder.layers[0].linear1.bias, model.encoder.layers[0].linear1.bias)
