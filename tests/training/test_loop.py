import copy
import time
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from jobs import make_data
from tiny import tiny_model

from compression_core.downloads import downloading
from compression_core.errors import CheckError, InputError
from compression_core.models.model import weights_of
from compression_core.options import Options
from slimline.console import collected_warnings
from slimline.framework import training_device
from slimline.methods.fine_tuning import fine_tune
from slimline.stopwatch import Stopwatch
from slimline.storage.journal import Journal
from slimline.training.loop import Objective, train
from slimline.training.optimizer import Optimizer
from slimline.training.schedules import FixedSteps, learning_rates


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def run(model, loss=lambda layer: layer.weight.sum() + layer.bias.sum(), **options):
    """Train one linear layer, and return it with the batch sizes seen and the steps evaluated at."""
    model, data, sizes, evaluated = model.copy(), make_data(model, rows=20, **options), [], []
    layer = model.network.extra = paddle.nn.Linear(1, 1)
    for parameter in layer.parameters():
        parameter.set_value(np.ones(parameter.shape, np.float32))

    class OneLayer(Objective):
        def losses(self, batch):
            sizes.append(len(batch.inputs["input_ids"]))
            return [loss(layer)]

    train(OneLayer(model, data), FixedSteps("test", data, evaluate=evaluated.append))
    return layer, sizes, evaluated


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0.5, 1, 0.875, 0.5, 0.125]),
        ({"lr_scheduler_type": "cosine"}, [0, 0.5, 1, 0.96194, 0.5, 0.03806]),
        ({"lr_scheduler_type": "constant"}, [1] * 6),
        ({"lr_scheduler_type": "constant_with_warmup"}, [0, 0.5, 1, 1, 1, 1]),
        ({"lr_scheduler_type": "polynomial", "power": 2, "lr_end": 0.2}, [0, 0.5, 1, 0.8125, 0.4, 0.2125]),
        ({"lr_scheduler_type": "polynomial", "warmup_steps": 10}, [0, 0.1, 0.2, 0.3, 0.6, 0.9]),
    ],
)
def test_learning_rates(options, expected):
    rate_at = learning_rates(Options(output_dir="out", learning_rate=1.0, warmup_ratio=0.2, **options), 10)
    assert [rate_at(step) for step in (0, 1, 2, 3, 6, 9)] == pytest.approx(expected, abs=1e-5)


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
    data, seen, scores = make_data(model, max_steps=3, save_steps=1, warmup_ratio=0), [], iter([-9, -5, -1, -3] * 2)

    def scorer(student, size):
        seen.append(weights_of(student.network)["classifier.weight"])
        return SimpleNamespace(score=next(scores))

    first, second = (
        weights_of(fine_tune(model, data, scorer, Journal()).network)["classifier.weight"] for _ in range(2)
    )
    assert np.array_equal(first, seen[2])
    assert not np.array_equal(first, seen[3])
    assert np.array_equal(first, second)


def test_fine_tuning_never_makes_a_trained_model_worse(model, capsys):
    scores = iter([90, 80])
    tuned = fine_tune(model, make_data(model, max_steps=2), lambda *_: SimpleNamespace(score=next(scores)), Journal())
    assert np.array_equal(tuned.network.classifier.weight, model.network.classifier.weight)
    assert "keeps its own weights" in capsys.readouterr().err


def test_steps_that_fp16_skips_are_counted_in_a_warning(model, monkeypatch):
    class Scaler(paddle.amp.GradScaler):
        """On a CPU, Paddle's own is off. This one finds an overflow in the first two steps."""

        factor = 8.0

        def step(self, optimiser):
            self.factor = max(self.factor / 2, 2)

        def state_dict(self):
            return {"scale": np.array([self.factor])}

    with collected_warnings() as warnings:
        run(model, max_steps=5)
        monkeypatch.setattr(paddle.amp, "GradScaler", Scaler)
        run(model, max_steps=5)
    assert ["skipped 2 of 5 steps" in warning for warning in warnings] == [True]


class Timed(Journal):
    """A run in which a step takes a second, and an evaluation as long as it is told. It can be killed at a step."""

    elapsed, checkpointed = 20.0, None

    def __init__(self, model, monkeypatch, evaluation_seconds, **options):
        self.model, self.data = model, make_data(model, **options)
        self.rates, self.evaluations, self.evaluation_seconds, self.killed_at = {}, 0, evaluation_seconds, None
        step = Optimizer.step

        def slow_step(optimiser, rate, number):
            if number == self.killed_at:
                raise KeyboardInterrupt
            self.elapsed, self.rates[number] = self.elapsed + 1, rate
            return step(optimiser, rate, number)

        monkeypatch.setattr(Optimizer, "step", slow_step)
        monkeypatch.setattr(time, "perf_counter", lambda: self.elapsed)

    def keep(self, name, parts, files=()):
        self.checkpointed = copy.deepcopy([*parts])

    def recall(self, name):
        return self.checkpointed

    def scorer(self, *_):
        self.elapsed, self.evaluations = self.elapsed + self.evaluation_seconds, self.evaluations + 1
        return SimpleNamespace(score=self.evaluations)

    def fine_tune(self):
        with collected_warnings() as warnings:
            fine_tune(self.model, self.data, self.scorer, self)
        return warnings


@pytest.mark.parametrize("killed_at", [None, 13])
def test_fine_tuning_takes_half_of_the_budget_and_finishes_its_schedule(model, monkeypatch, killed_at):
    options = {"time_budget": "120s", "max_steps": 1000, "warmup_steps": 200, "save_steps": 4, "learning_rate": 1e-4}
    timed = Timed(model, monkeypatch, 5, **options)
    if killed_at:
        timed.killed_at = killed_at
        with pytest.raises(KeyboardInterrupt):
            timed.fine_tune()
        timed.killed_at = None
    (warning,) = timed.fine_tune()
    rates = [*timed.rates.values()]
    assert 68 <= timed.elapsed <= 70
    assert len(rates) >= 35 and f"after {len(rates)} of the 1,000 steps of --max_steps" in warning
    assert np.argmax(rates) == pytest.approx(len(rates) / 5, abs=1)
    assert max(rates) > 0.9e-4 and rates[-1] < 0.05e-4


def test_fine_tuning_that_fits_is_as_without_a_budget(model, monkeypatch):
    runs = []
    for options in ({"time_budget": "100s"}, {"time_budget": "1s", "strategy": "ptq"}):
        with monkeypatch.context() as patch:
            timed = Timed(model, patch, 3, max_steps=12, save_steps=4, **options)
            runs.append((timed.fine_tune(), timed.rates, timed.evaluations))
    assert runs[0] == runs[1]
    assert (len(timed.rates), timed.evaluations) == (12, 4)


def test_downloads_are_not_on_the_stopwatch(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: sum(now))
    monkeypatch.setattr("compression_core.downloads._seconds", [])
    stopwatch = Stopwatch()
    now.append(3)
    with downloading():
        with downloading():
            now.append(50)
        now.append(10)
    now.append(4)
    assert stopwatch.elapsed == 7
