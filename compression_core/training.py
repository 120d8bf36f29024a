"""The training loop that every stage shares, and fine-tuning, the simplest use of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.batches import Batch
from compression_core.errors import CheckError
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.losses import task_loss
from compression_core.models.framework import seeded
from compression_core.models.model import Model, load_weights, set_training, weights_of
from compression_core.schedule import learning_rate
from compression_core.terminal import progress, say, warn

Kept = TypeVar("Kept")


class BestSoFar(Generic[Kept]):
    """What was at hand at the best score. Of equal scores the later wins, having been trained longer."""

    kept: Kept

    def __init__(self) -> None:
        self.score = -math.inf

    def offer(self, score: float, snapshot: Callable[[], Kept]) -> None:
        if score >= self.score or not hasattr(self, "kept"):
            self.score, self.kept = max(self.score, score), snapshot()


def train(
    network: nn.Layer,
    job: Job,
    title: str,
    losses: Callable[[Batch], Iterable[Tensor]],
    evaluate: Callable[[int], None],
) -> None:
    """Train the network's unfrozen weights in place. The gradients of all of a step's `losses` add up.

    `evaluate` gets the step's number every `save_steps` steps, and after the last one.
    """
    options, steps = job.options, job.training_steps
    optimiser = optimiser_for(network, job)
    since, total, counted = time.perf_counter(), 0.0, 0
    with seeded(options.seed), progress(range(1, steps + 1), title) as bar:
        for step, batches in zip(bar, job.training_batches(), strict=False):
            optimiser.set_lr(learning_rate(options, step - 1, steps))
            rows = [len(batch.inputs["input_ids"]) for batch in batches]
            for batch, count in zip(batches, rows, strict=True):
                for loss in losses(batch):
                    share = loss * (count / sum(rows))
                    share.backward()
                    total += float(share)
            take_step(optimiser, total, title, step)
            counted += 1
            if step % options.logging_steps == 0:
                epoch, batch_number = divmod(step - 1, job.steps_per_epoch)
                say(
                    f"{title}: step {step}/{steps}, epoch {epoch + 1}, batch {batch_number + 1}, "
                    f"learning rate {optimiser.get_lr():.2e}, loss {total / counted:.4f}, "
                    f"{counted / (time.perf_counter() - since):.2f} steps/s"
                )
                since, total, counted = time.perf_counter(), 0.0, 0
            if step % options.save_steps == 0 or step == steps:
                evaluate(step)


def take_step(optimiser: paddle.optimizer.Optimizer, loss: float, title: str, step: int) -> None:
    """Apply and clear the gradients, unless the loss shows that they would ruin the weights."""
    if not math.isfinite(loss):
        raise CheckError(f"{title}: the loss is {loss} at step {step}; try a lower --learning_rate")
    optimiser.step()
    optimiser.clear_grad(set_to_zero=False)


def fine_tune(model: Model, job: Job, judge: Judge) -> Model:
    """Return a copy trained on the labels, with the weights that scored best on dev."""
    student = model.copy()
    best: BestSoFar[dict] = BestSoFar()

    def evaluate(step: int) -> None:
        score = judge(student, job.options.per_device_eval_batch_size).score
        say(f"fine-tuning: step {step}, dev {job.metric} {score:.2f}")
        best.offer(score, lambda: weights_of(student.network))

    if trained := model.source.head_kind == model.head.kind:
        evaluate(0)  # so that more training cannot lower the baseline unnoticed
        start = best.kept
    else:
        _start_at_base_rates(student, job)
    fit(student, job, "fine-tuning", evaluate)
    if trained and best.kept is start:
        warn("fine-tuning lowered the dev score, so the model keeps its own weights; try a lower --learning_rate")
    load_weights(student.network, best.kept)
    return student


def fit(model: Model, job: Job, title: str, evaluate: Callable[[int], None] = lambda step: None) -> None:
    """Train the model on the labels, in place."""

    def losses(batch: Batch) -> list[Tensor]:
        return [task_loss(job.task, model.forward(batch.inputs), batch)]

    set_training(model.network, True)
    model.encoder.first_only = model.head.reads == "first"
    train(model.network, job, title, losses, evaluate)
    model.encoder.first_only = False
    set_training(model.network, False)


def _start_at_base_rates(model: Model, job: Job) -> None:
    """Set a new multi-label head's bias to each label's log-odds in the training data.

    Most labels are rare. From a bias of zero, the quickest way to learn that is to saturate the pooler,
    after which the input no longer reaches the logits.
    """
    for output in (output for output in job.task.outputs if output.kind == "multi_label"):
        sample = job.training_sample("base rates", tokens=0, least=2000)
        targets = np.array([feature.targets[output.name] for feature in sample])
        rates = (targets.sum(axis=0) + 0.5) / (len(targets) + 1)
        linears = [layer for layer in model.network.sublayers() if isinstance(layer, nn.Linear)]
        if fitting := [layer for layer in linears if layer.bias is not None and layer.bias.shape == [len(rates)]]:
            fitting[-1].bias.set_value(np.log(rates / (1 - rates)).astype(np.float32))


def optimiser_for(network: nn.Layer, job: Job) -> paddle.optimizer.Optimizer:
    options = job.options
    parameters = [parameter for parameter in network.parameters() if not parameter.stop_gradient]
    matrices = {parameter.name for parameter in parameters if parameter.ndim > 1}  # not biases or norms
    return paddle.optimizer.AdamW(
        learning_rate=options.learning_rate,
        beta1=options.adam_beta1,
        beta2=options.adam_beta2,
        epsilon=options.adam_epsilon,
        parameters=parameters,
        weight_decay=float(options.weight_decay),
        apply_decay_param_fun=matrices.__contains__,
        grad_clip=nn.ClipGradByGlobalNorm(options.max_grad_norm) if options.max_grad_norm else None,
    )
