from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from jobs import make_job
from tiny import tiny_model

from compression_core.errors import CheckError, InputError
from compression_core.models.framework import training_device
from compression_core.models.model import weights_of
from compression_core.options import Options
from compression_core.training import fine_tune, train


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def run(model, loss=lambda layer: layer.weight.sum() + layer.bias.sum(), **options):
    """Train one linear layer, and return it with the batch sizes seen and the steps evaluated at."""
    layer, sizes, evaluated = paddle.nn.Linear(1, 1), [], []
    for parameter in layer.parameters():
        parameter.set_value(np.ones(parameter.shape, np.float32))

    def losses(batch):
        sizes.append(len(batch.inputs["input_ids"]))
        return [loss(layer)]

    train(layer, make_job(model, rows=20, **options), "test", losses, evaluated.append)
    return layer, sizes, evaluated


def test_evaluation_happens_at_each_multiple_and_at_the_end(model):
    _, sizes, evaluated = run(model, max_steps=195)
    assert (len(sizes), evaluated) == (195, [100, 195])
    assert run(model, max_steps=3)[1:] == ([8, 8, 4], [3])


def test_epochs_may_be_fractional_and_may_drop_the_short_batch(model):
    assert run(model, num_train_epochs=1.5)[1] == [8, 8, 4, 8, 8]
    assert run(model, num_train_epochs=1.5, dataloader_drop_last=True)[1] == [8, 8, 8]


def test_accumulated_batches_make_one_step(model):
    assert run(model, gradient_accumulation_steps=2, per_device_train_batch_size=6)[1:] == ([6, 6, 4, 4], [2])


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="this Paddle may have a GPU")
@pytest.mark.parametrize("options", [{"device": "gpu"}, {"fp16": True}, {"bf16": True}])
def test_without_a_gpu_the_message_says_what_to_install(model, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}.* needs a GPU.*paddlepaddle-gpu"):
        run(model, **options)


@pytest.mark.parametrize(
    ("backend", "options", "outcome"),
    [
        (None, {"fp16": True}, "gpu"),
        (None, {"bf16": True}, "compute capability 8.0"),
        ("gloo", {}, "cpu"),
        ("gloo", {"device": "gpu"}, "gloo joins only CPUs"),
        ("auto", {}, "gpu"),
        ("auto", {"device": "cpu"}, "need PADDLE_DISTRI_BACKEND=gloo"),
    ],
)
def test_the_device_suits_the_gpu_and_the_launcher(monkeypatch, backend, options, outcome):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda: (7, 5))
    if backend:
        monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
        monkeypatch.setenv("PADDLE_DISTRI_BACKEND", backend)
    if outcome in ("cpu", "gpu"):
        assert training_device(Options(output_dir="out", **options)) == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            training_device(Options(output_dir="out", **options))


@pytest.mark.skipif(not paddle.is_compiled_with_cuda(), reason="needs paddlepaddle-gpu and a GPU")
@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"bf16": True}])
def test_training_on_a_gpu_follows_that_on_the_cpu(model, options):
    moved = [run(model, learning_rate=0.1, **given)[0].weight.item() for given in ({"device": "cpu"}, options)]
    assert moved[0] == pytest.approx(moved[1], abs=0.01)


def test_biases_do_not_decay(model):
    options = {"max_steps": 1, "warmup_ratio": 0, "learning_rate": 0.1, "weight_decay": 0.5}
    layer = run(model, lambda layer: 0 * (layer.weight.sum() + layer.bias.sum()), **options)[0]
    assert (layer.weight.item(), layer.bias.item()) == pytest.approx((0.95, 1))


def test_gradients_are_clipped_unless_that_is_off(model):
    # With a huge epsilon, Adam's first step is proportional to the gradient.
    options = {"max_steps": 1, "warmup_ratio": 0, "learning_rate": 100.0, "adam_epsilon": 1e4}
    moved = [1 - run(model, lambda a: 50 * a.weight.sum(), max_grad_norm=n, **options)[0].weight.item() for n in (2, 0)]
    assert moved == pytest.approx([0.02, 0.5], rel=0.01)


def test_a_loss_that_is_not_a_number_stops_the_run(model):
    with pytest.raises(CheckError, match=r"NaN at step 1.*learning_rate"):
        run(model, lambda layer: layer.weight.sum() * float("nan"), max_steps=2)


def test_fine_tuning_keeps_the_best_weights_and_is_repeatable(model):
    job, seen, scores = make_job(model, max_steps=3, save_steps=1, warmup_ratio=0), [], iter([-9, -5, -1, -3] * 2)

    def judge(student, size):
        seen.append(weights_of(student.network)["classifier.weight"])
        return SimpleNamespace(score=next(scores))

    first, second = (weights_of(fine_tune(model, job, judge).network)["classifier.weight"] for _ in range(2))
    assert np.array_equal(first, seen[2])
    assert not np.array_equal(first, seen[3])
    assert np.array_equal(first, second)


def test_fine_tuning_never_makes_a_trained_model_worse(model, capsys):
    scores = iter([90, 80])
    tuned = fine_tune(model, make_job(model, max_steps=2), lambda *_: SimpleNamespace(score=next(scores)))
    assert np.array_equal(tuned.network.classifier.weight, model.network.classifier.weight)
    assert "keeps its own weights" in capsys.readouterr().err
