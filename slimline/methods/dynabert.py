"""`dynabert`: order the units by importance, then distil the model into several widths at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import paddle
from paddle import Tensor

from compression_core.batches import Batch
from compression_core.distillation import distillation_loss, label_loss, task_loss
from compression_core.models.model import Model, evaluation_mode, weights_of
from compression_core.pruning.activations import cache_activations
from compression_core.pruning.importance import measure_importance, reorder
from compression_core.pruning.reconstruction import reconstruct
from compression_core.pruning.surgery import at_width, config_at_width
from compression_core.terminal import say
from slimline.console import progress
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.storage.journal import Journal
from slimline.training.loop import Objective, train
from slimline.training.schedules import BestSoFar, FixedSteps

IMPORTANCE_TOKENS, RECONSTRUCTION_TOKENS, LEAST_EXAMPLES = 16_000, 24_000, 64
HIDDEN_WEIGHT = 0.1


class ElasticDistillation(Objective):
    """Each width of the supernet learns the teacher's logits and hidden states, without dropout, as it is served."""

    cls_only = False

    def __init__(self, model: Model, data: TaskData, teacher: Model) -> None:
        super().__init__(model, data, teacher)
        self.teacher, self.other_networks = teacher, [teacher.network]

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        from compression_core.pruning.ofa import elastic  # only now, because PaddleSlim takes seconds to import

        with paddle.no_grad(), evaluation_mode(self.teacher.network), self.teacher.tracing() as trace:
            logits = [values.numpy() for values in self.teacher.forward(batch.inputs)]
        states = [values.numpy() for values in trace.states]
        batch = replace(batch, unread=None)  # as in the paper, every real position counts, read by the task or not
        for width in self.data.options.widths:
            with elastic(self.model, width, self.teacher.config):
                outputs = self.data.task.outputs
                loss = distillation_loss(self.model, outputs, batch, logits, states, hidden_weight=HIDDEN_WEIGHT)
            yield loss


def dynabert(teacher: Model, data: TaskData, scorer: Scorer, journal: Journal) -> list[Model]:
    """Return a smaller model for each width, each with the weights at which it scored best on dev."""
    options, full = data.options, teacher.config
    supernet = at_width(by_importance(teacher, data), options.widths[0])
    if supernet.config != full and not journal.recall(journal.checkpoint):  # a checkpoint has the weights already
        # This gives distillation a start that a short run could not reach.
        sample = data.training_sample("refit", tokens=RECONSTRUCTION_TOKENS, least=LEAST_EXAMPLES)
        cache = cache_activations(teacher, progress(data.fitting_batches(sample, 16), "reconstruction"))
        supernet = reconstruct(supernet, teacher, cache)
        del cache
    best = {width: BestSoFar() for width in options.widths}

    def evaluate(step: int) -> None:
        for width, holder in best.items():
            narrow, score = at_width(supernet, width, full), 0.0
            if data.training_steps > options.save_steps:  # otherwise there is nothing to choose between
                score = scorer(narrow, options.per_device_eval_batch_size).score
                say(f"dynabert: step {step}, width {width}, dev {data.metric} {score:.2f}")
            holder.offer(step, score, functools.partial(weights_of, narrow.network))

    train(
        ElasticDistillation(supernet, data, teacher), FixedSteps("dynabert", data, journal, evaluate, [*best.values()])
    )
    return [supernet.with_weights(config_at_width(full, width), holder.kept) for width, holder in best.items()]


def by_importance(model: Model, data: TaskData) -> Model:
    """Return the model reordered by importance on a bounded sample of training data."""
    task, sample = data.task, data.training_sample("importance", tokens=IMPORTANCE_TOKENS, least=LEAST_EXAMPLES)
    if task.splits.train.labelled:
        loss = functools.partial(task_loss, task)
    else:
        loss = functools.partial(label_loss, task.outputs)
    return reorder(model, measure_importance(model, progress(data.fitting_batches(sample, 8), "importance"), loss))
