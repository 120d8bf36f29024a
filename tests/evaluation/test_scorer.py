"""What a dev set shows of a drop, of a class, and of a tagger on long rows."""

import numpy as np
import pytest
from jobs import make_data
from slimline.tasks.sequence_classification.evaluator import Evaluator as Classifying
from slimline.tasks.token_classification.evaluator import Evaluator as Tagging
from tiny import tiny_model
from tokenizer_kinds import word_piece

from compression_core import Options, Output, Split
from compression_core.batches import Signature, length
from compression_core.data.words import words_row
from slimline.data.augmentation import AugmentedText
from slimline.evaluation.scorer import Scorer

INPUTS = "input_ids", "attention_mask"


def scored(truth, *models):
    """Return a scorer of rows with these labels, and its evaluation on each model's predictions."""
    names = {"0": "usual", "1": "other", "2": "rare"}
    settings = {"problem_type": "single_label_classification", "id2label": names, "max_seq_length": 8}
    rows = [{"text": "ada", "label": int(label)} for label in truth]
    signature = Signature(INPUTS, (Output("logits", "class"),), 0)
    scorer = Scorer(Classifying(settings, word_piece()), signature, Split("dev", rows), "accuracy")
    return scorer, *(scorer(lambda _, given=given: [np.eye(3)[given]], len(rows)) for given in models)


def test_the_interval_is_paired():
    predictions = np.arange(1000) % 2
    scorer, original, worse = scored([0] * 1000, predictions, np.where(np.arange(1000) < 100, 1, predictions))
    assert scorer.drop_interval(original, worse, 0) == pytest.approx((5 - 1.35, 5 + 1.35), abs=0.25)


@pytest.mark.parametrize(("rows", "doubt"), [(20, 15), (1000, 0.3)])
def test_no_changed_prediction_still_leaves_the_doubt_of_so_few_rows(rows, doubt):
    scorer, original = scored([0] * rows, np.arange(rows) % 2)
    assert scorer.drop_interval(original, original, 0) == pytest.approx((-doubt, doubt))


@pytest.mark.parametrize(
    ("rare", "missed", "options", "lost"),
    [
        (20, 9, {}, ("rare",)),
        (20, 3, {}, ()),  # a small part of the class
        (2, 1, {}, ()),  # one row may be luck
        (20, 9, {"max_class_drop": 0.5}, ()),
        (20, 20, {"max_class_drop": 1}, ()),
        (20, 9, {"max_metric_drop": 40}, ()),
    ],
)
def test_a_class_is_lost_when_much_of_it_clearly_is(rare, missed, options, lost):
    truth = np.where(np.arange(1000) < rare, 2, np.arange(1000) % 2)
    scorer, original, worse = scored(truth, truth, np.where(np.arange(1000) < missed, 0, truth))
    assert scorer.lost_classes(original.tallies, worse.tallies, Options(output_dir="out", **options)) == lost


@pytest.mark.parametrize("labelled", [True, False])
def test_joined_rows_show_a_tagger_that_fails_only_at_late_positions(labelled):
    tokenizer, lengths = word_piece(), []
    settings = {"id2label": {"0": "O", "1": "B-PER"}, "tag_scheme": "IOB2", "max_seq_length": 64}
    tags = {"tags": ["O", "O", "B-PER", "O"]} if labelled else {}
    rows = [words_row(["the", "cat", "ada", "sat"]) | tags] * 90
    signature = Signature(INPUTS, (Output("logits", "token"),), 0)
    scorer = Scorer(Tagging(settings, tokenizer), signature, Split("dev", rows, labelled), "f1")
    joined = scorer.on_joined_rows(64, seed=0)

    def tagger(reach):
        def run(inputs):
            ids = inputs["input_ids"]
            lengths.append(ids.shape[1])
            return [np.eye(2)[1 * ((ids == tokenizer.token_to_id("ada")) & (np.arange(ids.shape[1]) < reach))]]

        return run

    assert [scorer(tagger(reach), 8).score for reach in (64, 16)] == [100, 100]
    assert joined(tagger(64), 8).score == 100
    assert joined(tagger(16), 8).score < 70
    assert max(lengths) == 62  # as many whole rows as fit


@pytest.mark.parametrize(("head", "share"), [("TokenClassification", 1 / 3), ("SequenceClassification", 0)])
def test_a_tagger_is_fitted_on_joined_rows_up_to_its_length(tmp_path, head, share):
    data = make_data(tiny_model(tmp_path, head=head), rows=600, max_seq_length=256)
    for sample in AugmentedText(data).sample(4000), data.training_sample("any", tokens=4000, least=1):
        lengths = np.array([*map(length, sample)])
        assert lengths[lengths > 30].sum() / lengths.sum() == pytest.approx(share, abs=0.06)
        assert lengths.max() in (range(230, 257) if share else range(30))
