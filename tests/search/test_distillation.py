"""Distillation for a given time, which is where `auto` needs the most memory."""

import gc
import itertools
from dataclasses import replace

import numpy as np
import paddle
from jobs import dev_batch, dev_features, logits_of, make_data
from tiny import tiny_model

from compression_core.quantization.spec import QuantizationSpec
from slimline.export.exporter import ModelExporter
from slimline.search.distillation import distil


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
        distil(student, data, graph, batches, 12, itertools.count().__next__)
        assert optimizers() <= optimizers_before
    finally:
        gc.enable()
    assert error() < 0.9 * error_before
