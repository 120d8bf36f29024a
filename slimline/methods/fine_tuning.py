"""Fine-tuning on the labels, for a model without a trained head, or on request."""

from __future__ import annotations

import time

import numpy as np
from paddle import nn

from compression_core.models.model import Model, load_weights, weights_of
from compression_core.terminal import say, warn
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.storage.journal import Journal
from slimline.training.loop import TaskLoss, train
from slimline.training.pacing import Pace
from slimline.training.schedules import BestSoFar, FixedSteps


def fine_tune(model: Model, data: TaskData, scorer: Scorer, journal: Journal) -> Model:
    """Return a copy trained on the labels, with the weights that scored best on dev. It keeps to `auto`'s budget."""
    student, best, pace = model.copy(), BestSoFar(), Pace.within_budget(data.options, journal.elapsed)

    def evaluate(step: int) -> None:
        start = time.perf_counter()
        score = scorer(student, data.options.per_device_eval_batch_size).score
        if pace:
            pace.evaluated(time.perf_counter() - start)
        say(f"fine-tuning: step {step}, dev {data.metric} {score:.2f}")
        best.offer(step, score, lambda: weights_of(student.network))

    if model.source.head_kind == model.head.kind:
        evaluate(0)  # so that more training cannot lower the baseline unnoticed
    else:
        _initialise_biases(student, data)
    train(TaskLoss(student, data), FixedSteps("fine-tuning", data, journal, evaluate, [best], pace))
    if pace and not pace.evaluations:
        return student
    if not best.step:
        warn("fine-tuning lowered the dev score, so the model keeps its own weights; try a lower --learning_rate")
    load_weights(student.network, best.kept)
    return student


def _initialise_biases(model: Model, data: TaskData) -> None:
    """Give a new head the bias that each output's kind asks for, in its last linear layer of that size."""
    sample = data.training_sample("base rates", tokens=0, least=2000)
    linears = [layer for layer in model.network.sublayers() if isinstance(layer, nn.Linear) and layer.bias is not None]
    for output in data.task.outputs:
        if output.per_position or output.name not in sample[0].targets:
            continue
        bias = output.kind.initial_bias(np.array([feature.targets[output.name] for feature in sample]))
        if bias is not None and (fitting := [layer for layer in linears if layer.bias.shape == [len(bias)]]):
            fitting[-1].bias.set_value(bias.astype(np.float32))
