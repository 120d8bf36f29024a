"""The one training loop. An objective says what is minimised, and a schedule on which batches and for how long."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from compression_core.batches import Batch
from compression_core.distillation import task_loss
from compression_core.models.building import with_sizes
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import Model, Weights, freeze_embeddings, seeded, set_training, weights_of
from slimline.data.task_data import TaskData
from slimline.framework import on_device, training_device
from slimline.training import distributed
from slimline.training.distributed import Group
from slimline.training.optimizer import Optimizer
from slimline.training.schedules import Schedule, Step


class Objective(ABC):
    """A model to train in place, and its losses. Every process makes its own, from the same arguments."""

    dropout = trains_embeddings = False  # embedding matrices would take a large share of each step
    cls_only = True  # the last layer may skip the tokens that the head does not read
    other_networks: Sequence[nn.Layer] = ()  # that the losses run
    state: Sequence[Any] = ()  # objects whose attributes a checkpoint keeps

    def __init__(self, model: Model, data: TaskData, *arguments: Any) -> None:
        self.model, self.data, self.arguments = model, data, (model, *arguments)

    @abstractmethod
    def losses(self, batch: Batch) -> Iterable[Tensor]:
        """Return the batch's losses, whose gradients add up. Each may be computed after the last one's gradient."""

    def after_step(self, group: Group) -> None:
        return None


class TaskLoss(Objective):
    """Fine-tuning on the labels."""

    dropout = trains_embeddings = True

    def losses(self, batch: Batch) -> list[Tensor]:
        return [task_loss(self.data.task, self.model.forward(batch.inputs), batch)]


def train(objective: Objective, schedule: Schedule) -> None:
    """Train the objective's model, with the help of any other processes."""
    group, checkpoint = distributed.group_for(objective.data.task), schedule.resume()
    if group.size > 1:
        arguments = [_Weights.of(each) if isinstance(each, Model) else each for each in objective.arguments]
        group.broadcast((type(objective), asdict(objective.data.options), arguments, schedule.title, checkpoint))
    _loop(objective, group, schedule.title, checkpoint, schedule)


def worker_loop(group: Group, like: Model | None, data: TaskData) -> dict[str, Any]:
    """Take part in each training of the first process, on models `like` this one. Return the run's report."""
    while not isinstance(order := group.broadcast(None), dict):
        kind, options, arguments, title, checkpoint = order
        model, *others = (each.restored(like) if isinstance(each, _Weights) else each for each in arguments)
        _loop(kind(model, replace(data, options=replace(data.options, **options)), *others), group, title, checkpoint)
    return order


def _loop(objective: Objective, group: Group, title: str, checkpoint: Any, schedule: Schedule | None = None) -> None:
    """Only the first process has the schedule, and hands out each step."""
    options, network = objective.data.options, objective.model.network
    device = on_device(training_device(options), network, *objective.other_networks)
    with (
        _training_mode(objective),
        device,
        seeded(options.seed),
        Optimizer(network, options, title, group) as optimizer,
    ):
        if checkpoint:
            attributes, *optimizer_state = checkpoint
            for holder, values in zip(objective.state, attributes, strict=True):
                vars(holder).update(values)
            optimizer.restore(optimizer_state)

        def snapshot(*, resumable: bool) -> Iterator[Any]:
            yield [*map(vars, objective.state)]
            yield from optimizer.state(moments=resumable)

        steps: Iterator[Step] = schedule.steps(optimizer.losses, snapshot) if schedule else iter(())
        while step := group.broadcast(next(steps, None)):
            for index, (batch, share) in group.shard(enumerate(zip(step.batches, step.shares, strict=True))):
                # Each batch seeds its own dropout, which is then the same in any process, and in a resumed run.
                paddle.seed(int(np.random.SeedSequence([options.seed, step.number, index]).generate_state(1)[0]) or 1)
                for loss in optimizer.in_precision(objective.losses, batch):
                    optimizer.backward(loss * share)
            optimizer.step(step.learning_rate, step.number)
            objective.after_step(group)


@contextmanager
def _training_mode(objective: Objective) -> Iterator[None]:
    model = objective.model
    if not objective.trains_embeddings:
        freeze_embeddings(model, True)
    set_training(model.network, objective.dropout)
    model.encoder.cls_only = objective.cls_only and model.head_reads_cls
    yield
    model.encoder.cls_only = False
    set_training(model.network, False)
    if not objective.trains_embeddings:
        freeze_embeddings(model, False)


@dataclass(frozen=True)
class _Weights:
    """A model on its way to another process."""

    config: EncoderConfig
    settings: dict[str, Any]  # its source's config
    arrays: Weights

    @classmethod
    def of(cls, model: Model) -> _Weights:
        return cls(model.config, dict(model.source.config), weights_of(model.network))

    def restored(self, like: Model | None) -> Model:
        assert like is not None
        if self.settings != like.source.config:  # a student
            like = with_sizes(like, self.config, self.settings)
        return like.with_weights(self.config, self.arrays)
