"""Distillation for a planned number of steps, which is where `auto` needs the most memory."""

import gc
import itertools
from dataclasses import replace

import numpy as np
import paddle
from jobs import dev_batch, dev_features, logits_of, make_data
from tiny import tiny_model

from compression_core import Options
from compression_core.quantization.spec import QuantizationSpec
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


def test_the_clock_stops_an_overrun_and_the_plan_then_stops_at_the_same_step():
    def rates(plan, clock):
        schedule = PlannedSteps("it", Options(output_dir="unused"), itertools.count(), 1, plan, 100, 1000, clock)
        return [step.learning_rate for step in schedule.steps([], None)]

    slowing, plan = itertools.chain(range(20), itertools.count(20, 5)), Plan({})
    first = rates(plan, slowing.__next__)
    assert plan.figures == {"it: steps": 88, "it: steps taken": 30}
    assert rates(Plan(plan.figures), itertools.count(0, 1000).__next__) == first


def test_every_batch_is_replayed_at_each_lag():
    seen = [*replayed(iter(range(20)), (2, 5))]
    assert seen[::3] == [*range(20)]
    assert seen[30:33] == [10, 8, 5]
