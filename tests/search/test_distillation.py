"""Training by the clock, which is where `auto` needs the most memory."""

import gc
import weakref

import numpy as np
from compression_core.search import distillation
from jobs import dev_batch, make_data
from tiny import tiny_model

from compression_core.models.model import weights_of
from slimline.training.optimizer import Optimizer


def test_training_keeps_neither_a_second_model_nor_its_moments(tmp_path, monkeypatch):
    model, held = tiny_model(tmp_path), []
    data, before = make_data(model), weights_of(model.network)

    def watched(*given):
        optimiser = Optimizer(*given)
        held.append(weakref.ref(optimiser._adam))
        return optimiser

    def losses(student, batch):
        return [student.forward(batch.inputs)[0].square().mean()]

    monkeypatch.setattr(distillation, "Optimizer", watched)
    gc.disable()  # a chance collection would hide the leak
    try:
        trained = distillation.train_by_the_clock(model, data, iter([dev_batch(data)] * 3), losses, 1e6, 1.0, 3)
        assert [adam() for adam in held] == [None]
    finally:
        gc.enable()
    assert trained is model
    assert any(not np.array_equal(values, before[name]) for name, values in weights_of(model.network).items())
