import numpy as np
import paddle
import pytest
import scipy.special
import scipy.stats
from jobs import dev_batch, make_data
from tiny import tiny_model

from compression_core import Output
from compression_core.batches import Batch
from compression_core.distillation import distillation_loss, label_loss, task_loss
from compression_core.outputs import KINDS
from compression_core.task import IGNORED
from slimline.data.task_data import as_one_step


def soft(kind, student, teacher, mask=((1,),)):
    logits = paddle.to_tensor(np.float32(student), stop_gradient=False)
    loss = KINDS[kind].distillation_loss(logits, paddle.to_tensor(np.float32(teacher)), np.array(mask, bool), 1.0)
    return float(loss), paddle.grad(loss, logits)[0].numpy().ravel()


def test_soft_cross_entropy():
    loss, slope = soft("class", [[1, 0]], [[2, 0]])
    assert loss == pytest.approx(0.432465, abs=1e-6)
    assert slope == pytest.approx([-0.149738, 0.149738], abs=1e-6)
    loss, slope = soft("class", [[2, 0]], [[2, 0]])
    assert loss == pytest.approx(0.365334, abs=1e-6)
    assert slope == pytest.approx([0, 0], abs=1e-6)


def test_multi_label_and_regression_have_losses_of_their_own():
    assert soft("multi_label", [[1, 0]], [[2, 0]])[0] == pytest.approx(0.562806, abs=1e-6)
    assert soft("regression", [[1]], [[2]])[0] == 1


def test_padding_changes_no_distillation_loss():
    assert soft("token", [[[1, 0], [9, -9]]], [[[2, 0], [-5, 5]]], [[1, 0]])[0] == pytest.approx(0.432465, abs=1e-6)
    assert soft("position", [[1, 0, 9]], [[2, 0, 7]], [[1, 1, 0]])[0] == pytest.approx(0.432465, abs=1e-6)


def test_hidden_states_add_their_squared_errors_and_temperature_softens_both_sides(tmp_path):
    model = tiny_model(tmp_path)
    data = make_data(model)
    outputs, batch = data.task.outputs, dev_batch(data)
    with model.tracing() as trace:
        logits = [values.numpy() for values in model.forward(batch.inputs)]
    states = [values.numpy() + 0.5 for values in trace.states]
    plain = float(distillation_loss(model, outputs, batch, logits))
    for count in (2, 3):
        loss = distillation_loss(model, outputs, batch, logits, states[-count:], hidden_weight=0.1)
        assert float(loss) - plain == pytest.approx(0.1 * count * 0.25, abs=1e-6)
    entropy = scipy.stats.entropy(scipy.special.softmax(logits[0] / 2, axis=1), axis=1).mean()
    assert float(distillation_loss(model, outputs, batch, logits, temperature=2)) == pytest.approx(4 * entropy)


@pytest.mark.parametrize(
    ("kind", "logits", "target", "mask", "expected"),
    [
        ("class", [[1, 0]], [0], [[1]], 0.313262),
        ("token", [[[1, 0], [9, -9]]], [[0, IGNORED]], [[1, 0]], 0.313262),
        ("position", [[1, 0, 9]], [0], [[1, 1, 0]], 0.313262),
        ("multi_label", [[1, -1]], [[1, 0]], [[1]], 0.313262),
        ("regression", [[1], [3]], [2, 4], [[1], [1]], 1),
    ],
)
def test_task_losses_with_labels_and_with_the_models_own(kind, logits, target, mask, expected):
    outputs, values = (Output("y", kind),), [paddle.to_tensor(np.float32(logits))]
    batch = Batch({"attention_mask": np.array(mask)}, {"y": np.array(target)})
    task = type("Task", (), {"outputs": outputs, "loss": None})
    assert float(task_loss(task, values, batch)) == pytest.approx(expected, abs=1e-6)
    assert float(label_loss(outputs, values, Batch(batch.inputs, {}))) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "logits", "target", "expected"),
    [
        ("class", [[1, 0], [5, -5]], [0, IGNORED], 0.313262),
        ("multi_label", [[1], [5]], [[1], [IGNORED]], 0.313262),
        ("regression", [[1], [5]], [3, np.nan], 4),
    ],
)
def test_a_row_without_a_label_adds_nothing_to_the_loss(kind, logits, target, expected):
    task = type("Task", (), {"outputs": (Output("y", kind),), "loss": None})
    values = paddle.to_tensor(np.float32(logits), stop_gradient=False)
    loss = task_loss(task, [values], Batch({"attention_mask": np.ones((2, 1))}, {"y": np.array(target)}))
    assert float(loss) == pytest.approx(expected, abs=1e-6)
    assert not paddle.grad(loss, values)[0].numpy()[1].any()
    rows = [Batch({"attention_mask": np.ones((1, 1))}, {"y": np.array([one])}) for one in target]
    parts = [task_loss(task, [values[at : at + 1]], batch) for at, batch in enumerate(as_one_step(rows, task.outputs))]
    assert float(sum(parts) / 2) == pytest.approx(expected, abs=1e-6)
