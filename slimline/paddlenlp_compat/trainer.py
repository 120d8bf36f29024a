"""PaddleNLP's trainer, with `compress` and `quant` run by our pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddlenlp import trainer

from compression_core.errors import InputError
from compression_core.models.model import seeded
from compression_core.options import Options, suggestion
from compression_core.terminal import warn
from slimline.console import collected_warnings
from slimline.data.task_data import TaskData
from slimline.evaluation.scorer import Scorer
from slimline.framework import copying_kernels, on_device
from slimline.graph_ptq.graph import load_graph
from slimline.machine import process_count
from slimline.paddlenlp_compat.arguments import read_options
from slimline.paddlenlp_compat.collation import check_dataset
from slimline.paddlenlp_compat.custom_evaluate import CustomEvaluate, CustomScorer
from slimline.paddlenlp_compat.metrics import BUILT_IN
from slimline.paddlenlp_compat.model import TrainerModel, convert_model, head_kind
from slimline.paddlenlp_compat.quant import SingleStage
from slimline.paddlenlp_compat.task_data import deduplicate_and_digest, make_task_data
from slimline.pipeline import quietly, run
from slimline.request import Request
from slimline.stopwatch import Stopwatch
from slimline.validation.errors import check_data

_QUANT_STAGES = ("ptq", "qat", "embeddings")


class Trainer(trainer.Trainer):
    """Takes PaddleNLP's arguments and, for question answering, `eval_examples`."""

    custom_evaluate: CustomEvaluate | None = None  # the last that `compress` was given; `quant` scores with it

    def __init__(self, *arguments: Any, eval_examples: Any = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._was_given_optimizer = getattr(self, "optimizer", None) is not None
        if eval_examples is not None:
            self.eval_examples = eval_examples

    def compress(self, custom_evaluate: CustomEvaluate | None = None) -> dict[str, Any]:
        """Run the strategy on a copy of the model, write what the scripts write, and return the report.

        `custom_evaluate(trainer, model, data_loader)` returns one number, higher is better, and replaces
        the built-in score. A model that is none of the three built-in tasks needs it.
        """
        self.custom_evaluate, stopwatch = custom_evaluate, Stopwatch()
        with collected_warnings() as warnings:
            options = self._options()
            with _isolated(options):
                converted, data, digest = self._task_data(options)
                scorer = self._required(self._scorer(converted, data))
                request = Request(
                    data,
                    converted.model.source,
                    digest,
                    stopwatch,
                    warnings,
                    live_model=converted.model,
                    custom_scorer=None if custom_evaluate is None else scorer,
                    # The criterion or custom_evaluate may have changed, which no digest shows, so the user must ask.
                    resumes=bool(self.args.resume_from_checkpoint),
                )
                return run(request)

    def quant(self, model_dir: str | os.PathLike[str], strategy: str) -> list[str]:
        """Run one stage, and return the folders that were written to.

        `ptq` reads `model.*` in the folder `model_dir`, or else `input_infer_model_path`. `qat` trains a copy of
        the trainer's model, and writes to `model_dir`. For `embeddings`, `model_dir` is a file prefix.
        """
        if strategy not in _QUANT_STAGES:
            raise InputError(
                f"quant() has no stage {strategy!r}{suggestion(strategy, _QUANT_STAGES)}; "
                f"give one of {', '.join(_QUANT_STAGES)}"
            )
        options, given = self._options(strategy=strategy), Path(model_dir)
        if options.dry_run:
            raise InputError("--dry_run is for compress(); leave it out for quant()")
        if process_count() > 1:
            raise InputError("quant() runs in one process; start it without the launcher, or call compress()")
        place = given.parent if strategy == "embeddings" else given
        prefix = given if strategy == "embeddings" else Path(options.input_infer_model_path or given / "model")
        with _isolated(options), copying_kernels():
            graph = None if strategy == "qat" else load_graph(prefix.expanduser())
            converted, data, _ = self._task_data(options)
            check_data(data, fine_tunes=False)
            stage = SingleStage(place, data, self._scorer(converted, data))
            if graph is None:
                stage.qat(converted.model, self._required(stage.scorer))
            elif strategy == "ptq":
                return [str(place / name) for name in stage.ptq(graph)]
            else:
                stage.embeddings(graph)
        return [str(place)]

    def _required(self, scorer: Scorer | None) -> Scorer:
        if scorer is None:
            raise InputError(
                f"{type(self.model).__name__} is not one of PaddleNLP's sequence classifiers, taggers or "
                "question answerers, so it has no built-in score; pass custom_evaluate"
            )
        return scorer

    def _options(self, **overrides: Any) -> Options:
        if self.model is None:
            raise InputError("the trainer has no model; give it one")
        kind = head_kind(self.model)
        options = read_options(self.args, BUILT_IN[kind].options if kind else Options, **overrides)
        if self._was_given_optimizer and options.trains:
            warn("the trainer's optimizers are for train(); compression makes its own from the arguments")
        return options

    def _task_data(self, options: Options) -> tuple[TrainerModel, TaskData, str]:
        """Return our copy of the model, the task data, and a digest of the rows."""
        check_dataset(self.eval_dataset, "eval_dataset")
        training_set = self.train_dataset
        if training_set is None and not options.trains:
            training_set = self.eval_dataset
            if {"prune", "auto"} & {*options.stages}:
                raise InputError("pruning would be fitted to the rows that it is scored on; give a train_dataset")
        check_dataset(training_set, "train_dataset")
        converted = convert_model(self, training_set)
        built_in_score = self.custom_evaluate is None  # the user's own function may count on all of eval_dataset
        data = make_task_data(self, converted, training_set, options, built_in_score=built_in_score)
        return converted, *deduplicate_and_digest(data, divide=built_in_score)

    def _scorer(self, converted: TrainerModel, data: TaskData) -> Scorer | None:
        if self.custom_evaluate is not None:
            return CustomScorer(self.custom_evaluate, self, converted, data)
        return Scorer.of(data) if converted.built_in else None

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        """As PaddleNLP's, which by itself would also remove the columns that `label_names` names."""
        self._set_signature_columns_if_needed()
        self._signature_columns: list[str] = [*{*self._signature_columns, "labels", "start_positions", "end_positions"}]
        return super()._remove_unused_columns(dataset, description)


@contextmanager
def _isolated(options: Options) -> Iterator[None]:
    """Keep the frameworks' noise out of the terminal, and leave the caller's random numbers and mode as they were."""
    if not paddle.in_dynamic_mode():
        raise InputError("Paddle is in static-graph mode; call paddle.disable_static() first")
    tracer = paddle.base.framework._dygraph_tracer()
    was_training = tracer._train_mode  # any layer's `eval` switches this for the whole process
    try:
        with quietly(), on_device("cpu"), seeded(options.seed):
            yield
    finally:
        tracer._train_mode = was_training
