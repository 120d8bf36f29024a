import numpy as np
import pytest
from slimline.tasks.intent_and_slots.evaluator import Evaluator
from tokenizer_kinds import word_piece

from compression_core.data.words import text_row
from compression_core.task import IGNORED


def make(length=16):
    labels = {"intent_labels": ["Book", "Play"], "slot_labels": ["O", "B-genre", "I-genre"]}
    return Evaluator(labels | {"max_seq_length": length}, word_piece())


def row(text, intent, tags):
    return text_row(text) | {"intent": intent, "tags": tags.split()}


def test_both_outputs_get_targets():
    (feature,) = make().encode([row("play pop", "Play", "O B-genre")])
    assert feature.targets == {"intent_logits": 1, "slot_logits": [IGNORED, 0, 1, IGNORED, IGNORED, IGNORED]}


def test_the_windows_of_a_long_utterance_give_one_answer():
    evaluator, rows = make(length=4), [text_row("play new jazz")]
    features = evaluator.encode(rows)
    assert [feature.targets for feature in features] == [{}, {}]
    logits = [(np.array([1, 0]), np.eye(3)[[0, 0, 1, 0]]), (np.array([0, 3]), np.eye(3)[[0, 2, 0]])]
    assert evaluator.decode(rows, features, logits) == [
        {"intent": "Play", "slots": [{"type": "genre", "text": "new jazz", "start": 5, "end": 13}]}
    ]


def test_scores():
    evaluator = make()
    wanted = [row("play jazz", "Play", "O B-genre")] * 4
    found = [*wanted[:2], row("play jazz", "Book", "O B-genre"), row("play jazz", "Play", "O O")]
    tallies = evaluator.tally(evaluator.references(found), evaluator.references(wanted))
    assert evaluator.scores(tallies) == pytest.approx(
        {"mean_score": 80.357, "intent_accuracy": 75, "slot_f1": 85.714, "sentence_accuracy": 50}, abs=1e-3
    )
    assert set(evaluator.scores(tallies[[0, 1, 1]]).values()) == {100}
