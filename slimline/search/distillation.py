"""Distillation for a given time, from a teacher that runs in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from paddle import Tensor

from compression_core.batches import Batch
from compression_core.distillation import distillation_loss, task_loss
from compression_core.models.model import Model
from compression_core.outputs import TEMPERATURE
from slimline.data.task_data import TaskData
from slimline.export.onnx_files import OnnxGraph
from slimline.machine import fair_threads
from slimline.training.loop import Objective, train
from slimline.training.schedules import FixedTime

STEP_TOKENS = 1000
# Reconstruction leaves little to gain, and the logits' gradient is noisy. At the whole learning rate, or with the
# hidden states weighted as lightly as in DynaBERT, a round of distillation can undo more than it makes up for.
RATE_FACTOR, HIDDEN_WEIGHT = 0.4, 18.0


class Distillation(Objective):
    """The teacher gives its logits, then each layer's hidden states. A batch with labels learns from those instead."""

    def __init__(self, model: Model, data: TaskData, teacher: OnnxGraph, hidden_weight: float, weight: float) -> None:
        super().__init__(model, data, teacher, hidden_weight, weight)
        self.teacher = teacher.runner(fair_threads(data.options.thread_count))
        self.hidden_weight, self.weight = hidden_weight, weight

    def losses(self, batch: Batch) -> list[Tensor]:
        outputs = self.data.task.outputs
        if batch.targets:
            return [task_loss(self.data.task, self.model.forward(batch.inputs), batch)]
        results = self.teacher(batch.inputs)
        logits, states = results[: len(outputs)], results[len(outputs) :] if self.hidden_weight else []
        per_layer = self.hidden_weight / len(self.model.config.heads)
        loss = distillation_loss(
            self.model, outputs, batch, logits, states, temperature=TEMPERATURE, hidden_weight=per_layer
        )
        return [self.weight * loss]


def distil(
    model: Model,
    data: TaskData,
    teacher: OnnxGraph,
    batches: Iterator[Batch],
    seconds: float,
    clock: Callable[[], float],
) -> None:
    """Train the model in place for `seconds` of the `clock`."""
    schedule = FixedTime("distillation", data.options, batches, seconds, RATE_FACTOR, clock=clock)
    train(Distillation(model, data, teacher, HIDDEN_WEIGHT, 1.0), schedule)
