"""Scoring with the user's own `custom_evaluate`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import nn

from compression_core.batches import Runner
from compression_core.errors import InputError
from compression_core.task import Feature
from compression_core.terminal import say
from slimline.console import unmuted
from slimline.data.task_data import TaskData
from slimline.evaluation.rescaling import Rescalings, rescaled
from slimline.evaluation.scorer import Evaluation, Scorer
from slimline.paddlenlp_compat.model import TrainerModel

CustomEvaluate = Callable[[Any, nn.Layer, Any], float]

LARGEST_FRACTION = 10
"""A score up to this size counts as a fraction, or a sum of them. A wrong guess then only tightens the floor."""

_COMPARED_FEATURES = 64


class RunnerLayer(nn.Layer):
    """A model in any runtime, called as the trainer's own is."""

    def __init__(self, runner: Runner, converted: TrainerModel) -> None:
        super().__init__()
        self._runner, self._converted = runner, converted
        self.training = False

    def forward(self, *by_position: Any, **by_name: Any) -> Any:
        given = dict(zip(self._converted.parameters, by_position, strict=False)) | by_name
        if unknown := given.keys() - set(self._converted.parameters):
            raise TypeError(f"forward() got an unexpected argument {min(unknown)!r}")
        source, ids = self._converted.model.source, np.asarray(given["input_ids"])
        defaults = {"attention_mask": ids != source.pad_token_id}
        inputs = {}
        for name in source.input_names:
            values = defaults.get(name, np.zeros_like(ids)) if given.get(name) is None else given[name]
            inputs[name] = np.asarray(values).astype(np.int64)
        return self._converted.structure.rebuild([paddle.to_tensor(logits) for logits in self._runner(inputs)], inputs)

    # Paddle's own `eval` and `train` would switch a mode of the whole process.
    def eval(self) -> RunnerLayer:
        return self

    def train(self) -> RunnerLayer:
        return self


class CustomScorer(Scorer):
    """Scores with the user's function. The first model scored, the original, sets the scale of all the scores."""

    def __init__(self, evaluate: CustomEvaluate, trainer: Any, converted: TrainerModel, data: TaskData) -> None:
        self.signature, self.metric = data.signature, data.metric
        self.features = data.task.evaluator.encode(data.task.splits.dev.take())
        self._evaluate, self._trainer, self._converted = evaluate, trainer, converted
        self._allowed_drop, self._batch_size = data.options.max_metric_drop, data.options.serve_batch_size
        self._loader = trainer.get_eval_dataloader(trainer.eval_dataset)
        self._scale: int | None = None

    def __call__(self, runner: Runner, batch_size: int) -> Evaluation:
        with unmuted():
            value = _number(self._evaluate(self._trainer, RunnerLayer(runner, self._converted), self._loader))
        if self._scale is None:
            self._scale = 100 if abs(value) <= LARGEST_FRACTION else 1
            reading = "multiplied by 100" if self._scale == 100 else "taken as they are"
            say(
                f"custom_evaluate gives the original {value:.6g}, so its scores are {reading}: "
                f"--max_metric_drop {self._allowed_drop:g} lets it fall by {self._allowed_drop / self._scale:g}"
            )
        score = value * self._scale
        return Evaluation(score, {self.metric: score}, self.signature.run(runner, self.compared, batch_size), [], None)

    @property
    def compared(self) -> list[Feature]:
        return self.features[:: math.ceil(len(self.features) / _COMPARED_FEATURES)]

    def rescaled(self, evaluation: Evaluation, rescalings: Rescalings, runner: Runner | None) -> Evaluation:
        assert runner is not None
        return self(lambda inputs: rescaled(runner(inputs), rescalings), self._batch_size)

    def on_joined_rows(self, max_length: int, seed: int) -> None:
        """Return None, since the user's function reads its own batches."""

    def agreement(self, predictions: Any, others: Any) -> Any:
        """Return None, since the user's function gives no predictions to compare."""
        return None


def _number(result: Any) -> float:
    try:
        value = float(result)
    except (TypeError, ValueError, AssertionError):  # the last is Paddle's, for a tensor of several numbers
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"custom_evaluate returned {result!r}; it must return one finite number, higher is better")
    return value
