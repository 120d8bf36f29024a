"""`qat`: the encoder learns the labels, or else its float outputs, with its matmuls quantised as when served."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.distillation import distillation_loss, task_loss
from compression_core.models.encoder import find_encoder
from compression_core.models.model import Model, set_training, weights_of
from compression_core.quantization.calibration import static_scales
from compression_core.quantization.fake_quant import MovingAverage, RangeObserver, RecentRange
from compression_core.quantization.qat import FakeQuantModel
from compression_core.quantization.quantizable import Factors, QuantizableEncoder
from compression_core.quantization.spec import QuantizationSpec, Scales
from compression_core.terminal import say
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.export.onnx_graph import OnnxWriter
from slimline.methods.ptq import smoothing_for
from slimline.storage.formats import FORMAT_VERSION
from slimline.storage.journal import Journal
from slimline.training.distributed import Group
from slimline.training.loop import Objective, train
from slimline.training.schedules import BestSoFar, FixedSteps

STATE_FILE = "best_quant.pdparams"
BOUND_PENALTY = 1e-5


@dataclass(frozen=True)
class Trained:
    """The float model that training left, and the spec that quantises it as training did."""

    model: Model
    spec: QuantizationSpec
    bounds: dict[str, float]  # PACT's, by name

    def save(self, folder: Path) -> None:
        """Write the float weights, with each threshold and bound, in the format that `paddle.load` reads."""
        thresholds = {f"{name}.input_threshold": s.threshold for name, s in self.spec.inputs.items() if s.threshold}
        encoder = find_encoder(self.model.network)[0]
        learnt = {f"{encoder}.{name}": np.array([v], np.float32) for name, v in (self.bounds | thresholds).items()}
        state = weights_of(self.model.network) | learnt | {"format_version": np.array([FORMAT_VERSION])}
        with (folder / STATE_FILE).open("wb") as file:
            pickle.dump(state, file, protocol=4)


class QuantizationAwareLoss(Objective):
    """A fake-quantised copy's task loss or, without labels, its distillation loss, and a penalty on PACT's bounds."""

    def __init__(self, model: Model, data: TaskData, factors: Factors, pact_start: Scales | None) -> None:
        super().__init__(model, data, factors, pact_start)
        per_channel = data.options.weight_quantize_type == "channel_wise_abs_max"
        self.quantized = FakeQuantModel(model, factors, self._observer, pact_start, per_channel=per_channel)
        self.model, self.dropout = self.quantized.model, data.task.splits.train.labelled
        self.teacher = None if self.dropout else model
        self.other_networks = [model.network] if self.teacher else []
        self.state = [each.observer for each in self.quantized.quantizers.values() if each.observer is not None]
        self._largest = np.zeros(len(self.state))

    def _observer(self) -> RangeObserver | None:
        kind = self.data.options.activation_quantize_type
        if kind == "abs_max":
            return None
        return RecentRange() if kind == "range_abs_max" else MovingAverage(self.data.options.moving_rate)

    def losses(self, batch: Batch) -> list[Tensor]:
        penalty = sum(bound.ratio.square().sum() for bound in self.quantized.bounds.values())
        for quantizer in self.quantized.quantizers.values():
            quantizer.training = True  # which moves its observer, with or without dropout
        if self.teacher:
            loss = distillation_loss(self.model, self.data.task.outputs, batch, self.teacher(batch.inputs))
        else:
            loss = task_loss(self.data.task, self.model.forward(batch.inputs), batch)
        np.maximum(self._largest, [observer.undo() for observer in self.state], out=self._largest)
        return [loss + BOUND_PENALTY * penalty]

    def after_step(self, group: Group) -> None:
        """The observers move once a step, by all its batches, whichever process had them."""
        for observer, value in zip(self.state, group.max(self._largest).tolist(), strict=True):
            observer.update(value)
        self._largest[:] = 0


def qat(model: Model, data: TaskData, scorer: Scorer, journal: Journal) -> Trained:
    """Return the weights and thresholds that scored best on dev, in the runtime that will serve them."""
    options, encoder = data.options, QuantizableEncoder(model)
    factors = smoothing_for(encoder, data)
    pact_start = static_scales(encoder, data.probe_batches, ["hist"], factors)["hist"] if options.use_pact else None
    objective = QuantizationAwareLoss(model, data, factors, pact_start)
    best = BestSoFar()

    def evaluate(step: int) -> None:
        quantized = objective.quantized
        spec, bounds = quantized.spec(), {name: bound.value for name, bound in quantized.bounds.items()}
        runner = OnnxWriter(quantized.float.copy(), data.signature).optimized(spec).runner(options.thread_count)
        score = scorer(runner, options.per_device_eval_batch_size).score
        say(f"qat: step {step}, dev {data.metric} {score:.2f}")
        best.offer(step, score, lambda: (weights_of(quantized.float.network), spec, bounds))

    train(objective, FixedSteps("qat", data, journal, evaluate, [best]))
    weights, spec, bounds = best.kept
    result = model.with_weights(model.config, weights)
    set_training(result.network, False)
    return Trained(result, spec, bounds)
