"""The steps of a search. Each makes one model, or finds that it should not, and tries it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from compression_core.batches import Batch, Runner, length
from compression_core.distillation import fisher_weightings, fit_head_projection
from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.source import Source
from compression_core.models.students import student_of
from compression_core.pruning.hidden_size import can_project
from compression_core.quantization.embeddings import quantize_embeddings
from compression_core.quantization.spec import QuantizationSpec
from compression_core.terminal import say
from slimline.data.augmentation import SAMPLED_ROWS, AugmentedText
from slimline.data.task_data import TaskData
from slimline.export.exporter import ModelExporter
from slimline.machine import fair_threads
from slimline.methods.ptq import tolerated_error
from slimline.report.card import licence_of
from slimline.search import constants
from slimline.search.budget import Budget, pruning_work, trial_work
from slimline.search.distillation import (
    Distillation,
    PlannedSteps,
    interleaved,
    labelled_batches,
    replayed,
    supervised_batches,
    with_teacher,
)
from slimline.search.quantization import first_spec, spec_like
from slimline.search.sensitivity import PruningConfig, SensitivityProfile
from slimline.search.trials import Trial, Trials
from slimline.training.loop import train


class Steps:
    unpruned: Trial  # quantised as far as the floor allows; the teacher, and what everything else is made from

    def __init__(self, trials: Trials, budget: Budget, exporter: ModelExporter, text: TaskData) -> None:
        """`text` has the training rows that models may be fitted to."""
        self.trials, self.budget, self.exporter, self.text = trials, budget, exporter, text
        self.store, self.data, self.options, self.plan = trials.store, trials.store.data, trials.options, trials.plan
        self._profiles: dict[str, SensitivityProfile] = {}  # the unpruned model's and one more, for they are large

    def quantize(self, logit_error: float | None, *, static: bool = True) -> Trial:
        """Try the unpruned model, at about that `logit_error`. For None it stays float."""
        with self.budget.measuring("trial", 1):
            if logit_error is None:
                return self.trials.save(self.exporter, QuantizationSpec(), None, "float graph")
            return self._quantized(self.exporter, "quantised", logit_error, static=static)

    def prune(self, base: Trial, config: PruningConfig) -> Trial:
        """Prune and reconstruct a model, and see how its divergence compares with its saliency."""
        with self.store.stopwatch("prune"), self.budget.measuring("prune", self._pruning_work(base)):
            model = self.profile(base).pruner.prune(config.sizes, config.cls_layers, config.token_shares)
        trial = self._try(model, f"pruned from {base.name}", base)
        trial.pruned_from, trial.gain = base.name, config.gain
        if config.saliency:
            added = trial.divergence - base.divergence
            trial.saliency_factor = max(added / config.saliency, constants.SALIENCY_FACTOR / 10)
        return trial

    def student(self, keep_flops: float, seconds: Callable[[], float]) -> Trial:
        """Prune the hidden size and the units about equally, to that share of the FLOPs, and distil the result."""
        pruner, hidden = self.profile(self.unpruned).pruner, self.exporter.model.config.hidden_size
        size = max(round(0.9 * hidden * math.sqrt(keep_flops) / 32) * 32, constants.LEAST_HIDDEN_SIZE)
        size = size if size < hidden and can_project(pruner.model) else hidden
        # Units that see only [CLS] are nearly free in a batch, but not at batch 1 or in training.
        flops = replace(pruner.flops, mean_length=min(pruner.flops.mean_length, 4))
        dearest = max(flops.of_unit(sublayer, pruner.model.config) for sublayer in pruner.orders)
        keep_flops = max(keep_flops, 3 * dearest / flops.total(pruner.model.config) * size / hidden)  # a head or two
        with self.store.stopwatch("prune"):
            sizes = pruner.sizes_within(keep_flops, size, flops)
            model, projection = pruner.narrow(sizes, size) if size < hidden else (pruner.prune(sizes), None)
        trial = self._try(model, f"pruned from {self.unpruned.name}{self._train(model, seconds, projection)}")
        trial.projection = projection
        return trial

    def pretrained_student(self, source: Source, seconds: Callable[[], float]) -> Trial:
        original, seed = self.exporter.model, self.options.seed
        has_head = source.head_kind == original.head.kind and source.labels == original.head.labels != ()
        pretrained = load_model(source if has_head else replace(source, head_kind=None), original.head, seed)
        model = student_of(original, pretrained, seed)
        trained = self._train(model, seconds, None, pretrained=True, is_new=True)
        trial = self._try(model, f"{source.name}{trained}", related=False)
        trial.pretrained = {"name": source.name, "license": licence_of(source)}
        return trial

    def distil(self, base: Trial, seconds: Callable[[], float]) -> Trial | None:
        model = self.trials.model_of(base)
        model = model.copy() if model is self.exporter.model else model
        trained = self._train(model, seconds, base.projection, pretrained=bool(base.pretrained))
        return self._try(model, f"{base.name}{trained}", base) if trained else None

    # Profiles

    def profile(self, base: Trial) -> SensitivityProfile:
        if base.name not in self._profiles:
            self._profiles = {name: kept for name, kept in self._profiles.items() if name == self.unpruned.name}
            model, tokens = self.trials.model_of(base), self._profile_tokens()
            sample = self.new_text(0).sample(tokens, 16)
            with self.store.stopwatch("prune"), self.budget.measuring("profile", self._pruning_work(base)):
                self._profiles[base.name] = SensitivityProfile(model, self.trials.costs, self.data, sample)
        return self._profiles[base.name]

    def pruning_seconds(self, base: Trial, cost: float | None = None) -> float:
        """Return how long pruning `base` to a `cost`, or to about its own, and trying the result should take."""
        work, budget = self._pruning_work(base), self.budget
        profiling = 0 if base.name in self._profiles else budget.seconds("profile", work)
        return profiling + budget.seconds("prune", work) + budget.trial_seconds(cost or 0.7 * self.relative_cost(base))

    def student_seconds(self, keep_flops: float) -> float:
        """Return what a student takes besides its training: its own trial, and a pruned model of it."""
        budget, cost = self.budget, 1.3 * keep_flops  # its norms and sums shrink less than its FLOPs
        work = pruning_work(self._profile_tokens(), self.exporter.model.config, trial_work(cost))
        return 2 * budget.trial_seconds(cost) + budget.seconds("profile", work) + budget.seconds("prune", work)

    def relative_cost(self, trial: Trial) -> float:
        return min(trial.cost / self.unpruned.cost, 1)

    def _profile_tokens(self) -> int:
        """Every profile takes as many as the first."""
        config = self.exporter.model.config
        return int(self.plan.decide("tokens in a profile", lambda: self.budget.profile_tokens(config)))

    def _pruning_work(self, base: Trial) -> float:
        assert base.stage is not None
        return pruning_work(self._profile_tokens(), base.stage.config, trial_work(self.relative_cost(base)))

    # Training

    def new_text(self, stream: int) -> AugmentedText:
        return AugmentedText(self.text, self.exporter.model.source.tokenizer, stream)

    @cached_property
    def most_tokens(self) -> float:
        """How many a model may be trained on."""
        sample = [*itertools.islice(self.text.endless_features(), SAMPLED_ROWS)]
        return constants.MAX_EPOCHS * len(self.text.task.splits.train) * sum(map(length, sample)) / len(sample)

    @property
    def has_text_to_train(self) -> bool:
        return self.most_tokens >= 2 * constants.LEAST_STEPS * constants.STEP_TOKENS

    @cached_property
    def _teacher(self) -> Runner:
        graph = self.exporter.writer.optimized(self.unpruned.spec or QuantizationSpec(), with_states=True)
        return graph.runner(fair_threads(self.options.thread_count))

    def _train(
        self,
        model: Model,
        seconds: Callable[[], float],
        projection: np.ndarray | None,
        *,
        pretrained: bool = False,
        is_new: bool = False,
    ) -> str:
        """Distil in place, if `seconds` are enough or the head `is_new`. Return how much, in words, or else ""."""
        flops, clock = self.trials.costs.lengths, self.trials.timer.elapsed
        share = max(flops.total(model.config) / flops.total(self.exporter.model.config), 1e-3)
        title, time, start = f"distillation of {self.trials.next_folder}", seconds(), clock()
        most = max(self.most_tokens / constants.STEP_TOKENS, 4 * constants.LEAST_STEPS * is_new)
        least = self.budget.seconds("distil", share * constants.LEAST_STEPS * constants.STEP_TOKENS)
        if not (is_new or (self.has_text_to_train and self.plan.decide(f"{title}: runs", lambda: bool(time > least)))):
            return ""
        say(f"{title}, with {share:.0%} of the FLOPs{'' if self.plan.given else f', for up to {max(time, 0):.0f} s'}")
        least_rate, most_rate = constants.RATE_FACTORS
        rate = most_rate / 2 if pretrained else float(np.clip(least_rate * (2 * share) ** -1.5, least_rate, most_rate))
        with self.store.stopwatch("distillation"):
            text = self._text()
            first = self._fit_projection(model, text, time) if is_new and model.head.projection else []
            objective, batches = self._objective(model, share, projection, text, first, states=not pretrained)
            left = time - (clock() - start)
            train(objective, schedule := PlannedSteps(title, self.options, batches, rate, self.plan, left, most, clock))
        return f", distilled for {schedule.done:,} steps"

    def _text(self) -> Iterator[Batch]:
        embeddings = next(iter(self.exporter.writer.word_embeddings.values()), None)
        text = self.new_text(stream := len(self.trials.all) + 1).batches(constants.STEP_TOKENS, embeddings)
        if not self.text.task.splits.supervised:
            return text
        supervised = supervised_batches(self.text, self.store.scorer.index, stream)
        return interleaved(text, supervised, constants.SUPERVISED_BATCHES)

    def _fit_projection(self, model: Model, text: Iterator[Batch], seconds: float) -> list[Batch]:
        """Fit a new student's projection on the next batches, and return those with the teacher's outputs."""
        affordable = constants.PROJECTION_SHARE * seconds / self.budget.seconds("distil", constants.STEP_TOKENS / 4)
        count = self.plan.decide(
            "batches for a projection", lambda: int(np.clip(affordable, *constants.PROJECTION_BATCHES))
        )
        taught = with_teacher(
            itertools.islice(text, int(count)), self._teacher, len(self.data.task.outputs), None, states=True
        )
        pairs = [(replace(batch, states=()), batch.states[-1]) for batch in taught]
        fit_head_projection(model, self.exporter.model, pairs)
        return [batch for batch, _ in pairs]

    def _objective(
        self,
        model: Model,
        share: float,
        projection: np.ndarray | None,
        text: Iterator[Batch],
        taught: list[Batch],
        *,
        states: bool,
    ) -> tuple[Distillation, Iterator[Batch]]:
        """Return what a model with that `share` of the FLOPs learns, and on which batches, from those `taught`."""
        task = self.text.task
        fresh = with_teacher(text, self._teacher, len(task.outputs), projection, states=states)
        first = ((batch, batch.states) for batch in itertools.islice(fresh, constants.FISHER_BATCHES))
        batches = itertools.chain(taught, fresh)
        weightings, spared = fisher_weightings(model, task.outputs, first) if states else (), len(constants.REPLAY_LAGS)
        if share >= 1 / (1 + spared):  # or else the teacher would take longer than the student
            return Distillation(model, self.data, False, weightings), batches
        # A label for every token teaches more than a replay does, and reaches the embeddings of rare words.
        if all(o.kind.per_token for o in task.outputs) and task.splits.train.labelled and task.splits.dev.labelled:
            labelled = labelled_batches(self.text, len(self.trials.all))
            return Distillation(model, self.data, True, weightings), interleaved(batches, labelled, spared)
        return Distillation(model, self.data, False, weightings), replayed(batches, constants.REPLAY_LAGS)

    # Trying a model

    def _try(self, model: Model, made_by: str, like: Trial | None = None, *, related: bool = True) -> Trial:
        """Quantise and save a model. The matmuls that fall back are those of the model that it is `like`, if any.

        One that is `related` to the original has its kind of scales, or like it stays float.
        """
        start, unpruned = self.trials.timer.elapsed(), self.unpruned
        exporter = self.store.exporter(model)
        if related and (like or unpruned).logit_error is None:
            trial = self.trials.save(exporter, QuantizationSpec(), None, made_by)
        else:
            spec, error = (like or unpruned).spec, tolerated_error(self.data)
            static = (
                bool(spec and spec.has_static_scales) if related else self.options.activation_quantize_type != "abs_max"
            )
            trial = self._quantized(exporter, made_by, error, like.spec if like else None, static=static)
        self.budget.rates["trial"] = (self.trials.timer.elapsed() - start) / trial_work(self.relative_cost(trial))
        return replace(trial, projection=like.projection, pretrained=like.pretrained) if like else trial

    def _quantized(
        self, exporter: ModelExporter, made_by: str, error: float, like: QuantizationSpec | None = None, *, static: bool
    ) -> Trial:
        with self.store.stopwatch("ptq"):
            found = (
                spec_like(exporter, self.data, like) if like else first_spec(exporter, self.data, error, static=static)
            )
            ids = self._token_ids if static else None  # a model that needs dynamic scales has no error to spare
            embeddings = quantize_embeddings(exporter.model, self.options.embedding_quantize_type, ids)
        return self.trials.save(exporter, replace(found.spec, embeddings=embeddings), found.error, made_by)

    @cached_property
    def _token_ids(self) -> np.ndarray:
        sample = self.text.training_sample("frequencies", tokens=constants.COUNTED_TOKENS, least=1)
        return np.concatenate([feature.inputs["input_ids"] for feature in sample])
