"""Quantisation-aware training: the stack learns from the labels with its products rounded as they will be served."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core import team
from compression_core.batches import Batch
from compression_core.export.onnx_graph import OnnxWriter
from compression_core.formats import FORMAT_VERSION
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.losses import task_loss
from compression_core.models.encoder import find_encoder
from compression_core.models.model import Model, Weights, freeze_tables, replace_sublayer, set_training, weights_of
from compression_core.options import Options
from compression_core.quantization.calibration import calibrate
from compression_core.quantization.fake import Bound, MovingAverage, RecentRange, fake_quantise
from compression_core.quantization.layouts import token_steps
from compression_core.quantization.plan import WEIGHT_LIMIT, Integers, Plan, Scaling, products, to_integers
from compression_core.quantization.ptq import factors_for, probe_batches
from compression_core.quantization.rounding import weight_axis
from compression_core.terminal import say
from compression_core.training import BestSoFar, train

STATE_FILE = "best_quant.pdparams"
BOUND_PENALTY = 1e-5


@dataclass(frozen=True)
class Trained:
    """The float model that training left, and the plan that rounds it as training did."""

    model: Model
    plan: Plan
    state: dict[str, np.ndarray]  # the thresholds and bounds, by name


class InputRounder(nn.Layer):
    """Rounds a product's input. With no observer, each token has a threshold of its own."""

    def __init__(self, options: Options, bound: Bound | None) -> None:
        super().__init__()
        self.bound = bound
        self.observer: MovingAverage | RecentRange | None = None
        if options.activation_quantize_type == "range_abs_max":
            self.observer = RecentRange()
        elif options.activation_quantize_type != "abs_max":
            self.observer = MovingAverage(options.moving_rate)

    def forward(self, tokens: Tensor, observed: bool = True) -> Tensor:
        if self.observer is not None and self.training and observed:
            self.observer.update(float(tokens.detach().abs().max()))
        if self.bound is not None:
            tokens = self.bound(tokens)
        scaling = self.scaling()
        if scaling.threshold is None:
            return fake_quantise(tokens, 127 * token_steps(tokens.detach(), scaling))
        return fake_quantise(tokens, paddle.full([1], scaling.threshold))

    def scaling(self) -> Scaling:
        bound = self.bound.value if self.bound is not None else None
        if self.observer is None:
            return Scaling(None, largest_step=bound and bound / 127)
        return Scaling(min(self.observer.threshold, bound or np.inf))


class RoundedLinear(nn.Layer):
    """y = round(x)·round(W) + b, over the float layer's own parameters."""

    def __init__(
        self, linear: nn.Linear, rounder: InputRounder, observed: bool, factors: np.ndarray | None, options: Options
    ) -> None:
        super().__init__()
        self.register_buffer("factors", None if factors is None else paddle.to_tensor(factors), persistable=False)
        self.linear, self.rounder, self.observed = linear, rounder, observed
        self.limit, self.axis = WEIGHT_LIMIT, weight_axis(options)
        self.bound = Bound(float(self._smoothed().abs().max())) if options.use_pact else None

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.astype("float32")  # mixed precision would round it twice
        tokens, weight = tokens if self.factors is None else tokens * self.factors, self._clipped()
        thresholds = paddle.to_tensor(np.abs(weight.numpy()).max(axis=self.axis, keepdims=True))  # quicker in NumPy
        weight = fake_quantise(weight, thresholds, self.limit)
        return nn.functional.linear(self.rounder(tokens, self.observed), weight, self.linear.bias)

    def integers(self) -> Integers:
        return to_integers(self._clipped().numpy(), self.limit, self.axis)

    def _clipped(self) -> Tensor:
        return self._smoothed() if self.bound is None else self.bound(self._smoothed())

    def _smoothed(self) -> Tensor:
        return self.linear.weight if self.factors is None else self.linear.weight * (1 / self.factors).unsqueeze(1)


class Rounded:
    """A copy of a model whose products round their operands, and a float view of the same parameters."""

    def __init__(self, model: Model, job: Job) -> None:
        options, self.float = job.options, model.copy()
        self.model = self.float.copy(share_weights=True)
        self.factors = factors = team.told(factors_for(model, job))
        starts = calibrate(model, lambda: probe_batches(job), ["hist"], factors)["hist"] if options.use_pact else {}
        self.rounders: dict[str, InputRounder] = {}
        self.linears: dict[str, RoundedLinear] = {}
        layers = dict(self.model.encoder.named_sublayers())
        for product, names in products(model.shape).items():
            rounder = InputRounder(options, Bound(starts[product].threshold or 0.0) if starts else None)
            self.rounders[product] = rounder
            for name in names:
                # Q, K and V share one rounder. K is the first to run, and it always sees every token.
                observed = not name.endswith(("q_proj", "v_proj"))
                self.linears[name] = RoundedLinear(layers[name], rounder, observed, factors.get(product), options)
                replace_sublayer(self.model.encoder, name, self.linears[name])
        owners = {f"{product}.input_bound": rounder for product, rounder in self.rounders.items()}
        owners |= {f"{name}.weight_bound": linear for name, linear in self.linears.items()}
        self.bounds = {name: owner.bound for name, owner in owners.items() if owner.bound is not None}

    def snapshot(self) -> Trained:
        plan = Plan(
            {product: rounder.scaling() for product, rounder in self.rounders.items()},
            {name: linear.integers() for name, linear in self.linears.items()},
            factors=self.factors,
        )
        model = self.float.copy()
        freeze_tables(model, False)
        set_training(model.network, False)
        learnt = {name: bound.value for name, bound in self.bounds.items()}
        learnt |= {f"{name}.input_threshold": how.threshold for name, how in plan.inputs.items() if how.threshold}
        stack = find_encoder(model.network)[0]
        state = {f"{stack}.{name}": np.array([value], np.float32) for name, value in learnt.items()}
        return Trained(model, plan, state)


@team.shared
def qat(model: Model, job: Job, judge: Judge) -> Trained:
    """Return the weights and thresholds that scored best on dev, in the runtime that will serve them."""
    options, rounded = job.options, Rounded(model, job)
    student = rounded.model
    best: BestSoFar[tuple[Weights, Plan, dict[str, np.ndarray]]] = BestSoFar()
    observers = [rounder.observer for rounder in rounded.rounders.values() if rounder.observer is not None]
    largest = np.zeros(len(observers))

    def losses(batch: Batch) -> list[Tensor]:
        penalty = sum(bound.ratio.square().sum() for bound in rounded.bounds.values())
        loss = task_loss(job.task, student.forward(batch.inputs), batch) + BOUND_PENALTY * penalty
        # The observers move once a step, by all its batches, whichever process has them.
        np.maximum(largest, [observer.undo() for observer in observers], out=largest)
        return [loss]

    def after_step() -> None:
        for observer, value in zip(observers, team.largest(largest).tolist(), strict=True):
            observer.update(value)
        largest[:] = 0

    def evaluate(step: int) -> None:
        trained = rounded.snapshot()
        runner = OnnxWriter(trained.model, job.signature).fast(trained.plan).runner(options.thread_count)
        score = judge(runner, options.per_device_eval_batch_size).score
        say(f"qat: step {step}, dev {job.metric} {score:.2f}")
        best.offer(step, score, lambda: (weights_of(trained.model.network), trained.plan, trained.state))

    freeze_tables(student, True)
    set_training(student.network, True)
    student.encoder.first_only = model.head.reads == "first"
    train(student.network, job, "qat", losses, evaluate, [best, *observers], after_step=after_step)
    weights, plan, state = best.kept
    result = model.with_weights(model.shape, weights)
    set_training(result.network, False)
    return Trained(result, plan, state)


def save_state(trained: Trained, folder: Path) -> None:
    """Write the float weights, with each threshold and bound, in the format that `paddle.load` reads."""
    state = weights_of(trained.model.network) | trained.state | {"format_version": np.array([FORMAT_VERSION])}
    with (folder / STATE_FILE).open("wb") as file:
        pickle.dump(state, file, protocol=4)
