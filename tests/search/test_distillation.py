"""Distillation for a planned number of steps, which is where `auto` needs the most memory."""

import gc
import itertools
from dataclasses import replace

import numpy as np
import paddle
import pytest
from jobs import dev_batch, dev_features, logits_of, make_data
from tiny import tiny_model

from compression_core import Options
from compression_core.distillation import distillation_loss, fisher_weightings
from compression_core.models.model import hooked
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import ModelExporter
from slimline.search.distillation import Distillation, PlannedSteps, replayed, with_teacher
from slimline.search.plan import Plan
from slimline.training.loop import train


def optimizers():
    return sum(issubclass(type(each), paddle.optimizer.Optimizer) for each in gc.get_objects())


def test_the_student_nears_the_teacher_and_no_optimizer_is_left_in_memory(tmp_path):
    teacher, student = tiny_model(tmp_path), tiny_model(tmp_path, seed=1)
    data = make_data(teacher, learning_rate=0.01)
    graph = ModelExporter(teacher, data, dev_features(data)).writer.optimized(QuantizationSpec(), with_states=True)
    batches = itertools.repeat(replace(dev_batch(data, slice(16)), targets={}))

    def error():
        return np.abs(logits_of(data, student) - logits_of(data, teacher)).mean()

    error_before, optimizers_before = error(), optimizers()
    gc.disable()  # a chance collection would hide the leak
    try:
        batches = with_teacher(batches, graph.runner(1), 1, None, states=True)
        schedule = PlannedSteps("it", data.options, batches, 2, Plan({}), 30, 1000, itertools.count().__next__)
        train(Distillation(student, data), schedule)
        assert optimizers() <= optimizers_before
    finally:
        gc.enable()
    assert error() < 0.9 * error_before


@pytest.mark.parametrize(("slows_at", "anneals"), [(20, True), (70, False)])
def test_a_machine_that_slows_takes_fewer_steps_and_the_plan_then_takes_the_same(slows_at, anneals):
    def rates(plan, clock):
        schedule = PlannedSteps("it", Options(output_dir="unused"), itertools.count(), 1, plan, 100, 1000, clock)
        return [step.learning_rate for step in schedule.steps([], None)]

    slowing, plan = itertools.chain(range(slows_at), itertools.count(slows_at, 1.3 if anneals else 5)), Plan({})
    first = rates(plan, slowing.__next__)
    assert plan.decisions["it: steps taken"] < plan.decisions["it: steps"]
    assert (first[-1] < 0.1 * max(first)) == anneals
    assert rates(Plan(plan.decisions), itertools.count(0, 1000).__next__) == first


def test_every_batch_is_replayed_at_each_lag():
    seen = [*replayed(iter(range(20)), (2, 5))]
    assert seen[::3] == [*range(20)]
    assert seen[30:33] == [10, 8, 5]


def test_the_hidden_error_is_weighted_towards_what_the_logits_depend_on(tmp_path):
    teacher, student = tiny_model(tmp_path), tiny_model(tmp_path, seed=1)
    data = make_data(teacher)
    graph = ModelExporter(teacher, data, dev_features(data)).writer.optimized(QuantizationSpec(), with_states=True)
    (batch,) = with_teacher(iter([dev_batch(data, slice(16))]), graph.runner(1), 1, None, states=True)
    weightings = fisher_weightings(student, data.task.outputs, [(batch, batch.states)])
    directions, sizes, _ = np.linalg.svd(weightings[-1])

    def effect(direction):
        shift = {f"layers.{len(weightings) - 1}.norm2": lambda _, state: state + paddle.to_tensor(direction / 10)}
        with hooked(student.encoder, shift):
            moved = student(batch.inputs)[0]
        return np.ptp(moved - student(batch.inputs)[0], axis=1).mean()

    assert sizes[0] > 5 * sizes[-1]
    assert effect(directions[:, 0]) > 10 * effect(directions[:, -1])
    with student.as_served():
        plain, weighted = (
            float(
                distillation_loss(
                    student, data.task.outputs, batch, batch.logits, batch.states, hidden_weight=9, weightings=w
                )
            )
            for w in ((), weightings)
        )
    assert weighted == pytest.approx(plain, rel=1e-3)


def test_text_to_distil_on_has_tokens_that_the_training_rows_lack_and_keeps_its_special_ones(tmp_path):
    model = tiny_model(tmp_path)
    data, tokenizer = make_data(model), model.source.tokenizer
    embeddings = np.random.default_rng(0).normal(size=(tokenizer.get_vocab_size(), 8))

    def rows(*given):
        batches = itertools.islice(AugmentedText(data, tokenizer).batches(500, *given), 8)
        return [ids[real] for batch in batches for ids, real in zip(batch.inputs["input_ids"], batch.real, strict=True)]

    plain, perturbed = rows(), rows(embeddings)
    assert {*np.concatenate(perturbed)} - {*np.concatenate(plain)}
    assert {(row[0], row[-1]) for row in perturbed} == {(plain[0][0], plain[0][-1])}
    assert not {*np.concatenate([row[1:-1] for row in perturbed])} & {
        plain[0][0],
        plain[0][-1],
        data.signature.pad_token_id,
    }
