"""Swapping rare tokens for their neighbours in the embedding matrix."""

import numpy as np
import pytest
from compression_core.pruning.rewording import NEIGHBOURS, Rewording
from compression_core.search import first_stage
from jobs import make_data
from tiny import tiny_model

from compression_core.models.families import WORD_EMBEDDINGS
from compression_core.models.model import weights_of
from compression_core.pruning import rewording
from slimline.data.augmentation import AugmentedText

GROUPS = 40


def grouped_table():
    """Tokens in tight groups, far from the origin, whose rows differ in length."""
    random = np.random.default_rng(0)
    centres = np.repeat(random.standard_normal((GROUPS, 64)), NEIGHBOURS, axis=0)
    lengths = random.uniform(0.5, 3, (len(centres), 1))
    return (5 + lengths * (centres + 0.05 * random.standard_normal(centres.shape))).astype(np.float32)


def test_neighbours_are_the_nearest_by_angle_around_the_centre():
    table = grouped_table()
    centred = table - table.mean(axis=0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True)
    expected, reword = np.sort(np.argsort(-centred @ centred.T)[:, :NEIGHBOURS]), Rewording(table)
    for ids in np.array([7, 300, 7]), np.arange(len(table))[::-1], np.zeros(0, int):
        assert np.array_equal(np.sort(reword.neighbours(ids)), expected[ids])


def test_only_rare_free_tokens_change_and_they_stay_in_their_group():
    random, size = np.random.default_rng(0), GROUPS * NEIGHBOURS
    before = np.where(random.random(40_000) < 0.8, 3, random.integers(4, size, 40_000))
    words, free = before.copy(), np.arange(len(before)) % 20 > 0
    Rewording(grouped_table())(words, [20] * 2000, free, random)
    open_to_change = free & (before != 3)
    assert np.array_equal(words[~open_to_change], before[~open_to_change])
    assert np.array_equal(words // NEIGHBOURS, before // NEIGHBOURS)
    assert (words != before)[open_to_change].mean() == pytest.approx(0.56, abs=0.04)


def test_a_table_may_be_smaller_than_a_neighbourhood():
    assert sorted(Rewording(np.eye(3, dtype=np.float32)).neighbours(np.array([1]))[0]) == [0, 1, 2]


def test_a_first_stage_is_taught_words_that_the_training_rows_lack(tmp_path, monkeypatch):
    model = tiny_model(tmp_path)
    data = make_data(model, labelled=False)
    rows = [feature.inputs["input_ids"] for feature in data.task.evaluator.encode(data.task.splits.train.take())]
    (table,) = (array for name, array in weights_of(model.network).items() if name.endswith(WORD_EMBEDDINGS))
    monkeypatch.setattr(rewording, "RARE_SHARE", 1)  # in so small a vocabulary, none is rare
    monkeypatch.setattr(first_stage, "open_teacher", lambda *_: None)
    monkeypatch.setattr(first_stage, "train_by_the_clock", lambda _, __, lessons, *rest: next(lessons))
    batch = first_stage.teach(model, data, None, AugmentedText(data), 1)
    ids = batch.inputs["input_ids"]
    assert {*np.concatenate(rows)} < {*ids[batch.real], *np.concatenate(rows)} <= {*range(len(table))}
    assert ({*ids[:, 0]}, {*ids[np.arange(len(ids)), batch.lengths - 1]}) == ({rows[0][0]}, {rows[0][-1]})
