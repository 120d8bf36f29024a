"""The training loop that every stage shares, and fine-tuning, the simplest use of it."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core import team
from compression_core.batches import Batch, has_label
from compression_core.job import Job
from compression_core.judging import Judge
from compression_core.losses import task_loss
from compression_core.models.framework import on_device, seeded, training_device
from compression_core.models.model import Model, load_weights, set_training, weights_of
from compression_core.optimiser import Optimiser
from compression_core.pacing import Pace
from compression_core.schedule import learning_rate
from compression_core.terminal import progress, say, warn

Kept = TypeVar("Kept")
Losses = Callable[[Batch], Iterable[Tensor]]


class BestSoFar(Generic[Kept]):
    """What was at hand at the best score. Of equal scores the later wins, having been trained longer."""

    kept: Kept

    def __init__(self) -> None:
        self.score, self.step = -math.inf, 0

    def offer(self, step: int, score: float, snapshot: Callable[[], Kept]) -> None:
        if score >= self.score or not hasattr(self, "kept"):
            self.score, self.step, self.kept = max(self.score, score), step, snapshot()


def train(
    network: nn.Layer,
    job: Job,
    title: str,
    losses: Losses,
    evaluate: Callable[[int], None],
    memory: Sequence[object] = (),
    *,
    after_step: Callable[[], None] = lambda: None,
    beside: Sequence[nn.Layer] = (),
    pace: Pace | None = None,
) -> None:
    """Train the network's unfrozen weights in place. The gradients of all of a step's `losses` add up.

    `evaluate` gets the step's number every `save_steps` steps, and after the last one. A checkpoint follows, which has
    the attributes of the objects in `memory` too. `beside` are the other networks that the losses run.
    A `pace` leaves out the steps and evaluations that it has no time for, and the schedule shrinks to the rest.
    """
    options, planned = job.options, job.training_steps
    memory = [*memory, pace] if pace else memory
    with on_device(training_device(options), network, *beside), seeded(options.seed):
        optimiser = Optimiser(network, options, title)
        step, steps = _resume(optimiser, job, memory)
        since, seen, data = time.perf_counter(), [], job.training_batches(step)
        with progress((), title, steps - step) as bar:
            while step < steps:
                step, start = step + 1, time.perf_counter()
                _learn(optimiser, losses, next(data), (options.seed, step))
                rate = learning_rate(options, (step - 1) * planned / steps, planned)
                seen.append(optimiser.step(rate, step))
                after_step()
                if pace:
                    steps = team.told(pace.last_step(job, step, time.perf_counter() - start))
                bar.total = bar.n + 1 + steps - step
                bar.update()
                if step % options.logging_steps == 0:
                    epoch, batch_number = divmod(step - 1, job.steps_per_epoch)
                    say(
                        f"{title}: step {step}/{steps}, epoch {epoch + 1}, batch {batch_number + 1}, "
                        f"learning rate {rate:.2e}, loss {np.mean(seen):.4f}, "
                        f"{len(seen) / (time.perf_counter() - since):.2f} steps/s"
                    )
                    since, seen = time.perf_counter(), []
                if team.leads() and (step % options.save_steps == 0 or step == steps):
                    if not pace or pace.may_evaluate(job, step, steps):
                        evaluate(step)
                    state = optimiser.state(moments=step < steps)
                    job.journal.keep(
                        job.journal.checkpoint, itertools.chain([step, steps, [*map(vars, memory)]], state)
                    )
    team.dismiss()
    optimiser.report_skipped_steps()
    if steps < planned:
        length = (
            f"--max_steps {planned}" if options.max_steps > 0 else f"--num_train_epochs {options.num_train_epochs:g}"
        )
        warn(
            f"{title} ended after {steps:,} of the {planned:,} steps of {length}, which do not fit in half of "
            f"--time_budget {options.time_budget}; give a longer one, or fine-tune first with --do_train alone"
        )


def _learn(optimiser: Optimiser, losses: Losses, batches: Sequence[Batch], seed: tuple[int, int]) -> None:
    """Each batch seeds its own dropout, which is then the same in any process, and in a run that was resumed."""
    rows = sum(len(batch.lengths) for batch in batches)
    for place, batch in team.my_share(enumerate(batches)):
        paddle.seed(int(np.random.SeedSequence([*seed, place]).generate_state(1)[0]) or 1)
        for loss in optimiser.in_precision(losses, batch):
            optimiser.learn(loss, len(batch.lengths) / rows)


def _resume(optimiser: Optimiser, job: Job, memory: Sequence[object]) -> tuple[int, int]:
    """Put every process where the checkpoint is, or else where the first is. Return that step, and the last to come."""
    if not (noted := team.told([*(job.journal.recall(job.journal.checkpoint) or ())])):
        team.copy_from_the_first(optimiser.parameters)
        return 0, job.training_steps
    done, steps, attributes, *state = noted
    for holder, values in zip(memory, attributes, strict=True):
        vars(holder).update(values)
    optimiser.restore(state)
    say(f"{optimiser.title}: resuming after step {done} of {steps}")
    return int(done), int(steps)


@team.shared
def fine_tune(model: Model, job: Job, judge: Judge) -> Model:
    """Return a copy trained on the labels, with the weights that scored best on dev. It keeps to `auto`'s budget."""
    student, pace = model.copy(), Pace.within_budget(job)
    best: BestSoFar[dict] = BestSoFar()

    def evaluate(step: int) -> None:
        start = time.perf_counter()
        score = judge(student, job.options.per_device_eval_batch_size).score
        if pace:
            pace.evaluated(time.perf_counter() - start)
        say(f"fine-tuning: step {step}, dev {job.metric} {score:.2f}")
        best.offer(step, score, lambda: weights_of(student.network))

    if model.source.head_kind != model.head.kind:
        _start_at_base_rates(student, job)
    elif team.leads():
        evaluate(0)  # so that more training cannot lower the baseline unnoticed
    fit(student, job, "fine-tuning", evaluate, [best], pace)
    if pace and not pace.evaluations:
        return student
    if not best.step:
        warn("fine-tuning lowered the dev score, so the model keeps its own weights; try a lower --learning_rate")
    load_weights(student.network, best.kept)
    return student


def fit(
    model: Model,
    job: Job,
    title: str,
    evaluate: Callable[[int], None] = lambda step: None,
    memory: Sequence[object] = (),
    pace: Pace | None = None,
) -> None:
    """Train the model on the labels, in place."""

    def losses(batch: Batch) -> list[Tensor]:
        return [task_loss(job.task, model.forward(batch.inputs), batch)]

    set_training(model.network, True)
    model.encoder.first_only = model.head.reads == "first"
    train(model.network, job, title, losses, evaluate, memory, pace=pace)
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
        rates = ((targets == 1).sum(axis=0) + 0.5) / (has_label(output, targets).sum(axis=0) + 1)
        linears = [layer for layer in model.network.sublayers() if isinstance(layer, nn.Linear)]
        if fitting := [layer for layer in linears if layer.bias is not None and layer.bias.shape == [len(rates)]]:
            fitting[-1].bias.set_value(np.log(rates / (1 - rates)).astype(np.float32))
