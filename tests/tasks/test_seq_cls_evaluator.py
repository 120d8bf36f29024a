import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from slimline.tasks.sequence_classification.evaluator import Evaluator
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from compression_core import InputError, Split

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


METRICS = {
    SINGLE: ("accuracy", "macro_f1", "mcc"),
    MULTI: ("micro_f1", "macro_f1"),
    REGRESSION: ("spearman", "pearson"),
}


def tokenizer():
    made = Tokenizer(models.WordLevel({"[CLS]": 0, "[SEP]": 1, "a": 2, "b": 3}, unk_token="a"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    return made


def evaluator(problem_type=SINGLE, labels="xyz", source=None, **settings):
    names = {str(number): label for number, label in enumerate(labels)}
    settings = {"problem_type": problem_type, "id2label": names, "max_seq_length": 8} | settings
    return Evaluator(settings, source or tokenizer())


def decode(scorer, logits):
    return scorer.decode([{}] * len(logits), [], [(np.float32(row),) for row in logits])


def scores(scorer, logits, labels):
    references = scorer.references([{"label": label} for label in labels])
    found = scorer.scores(scorer.tally(decode(scorer, logits), references))
    assert {scorer.metrics[0]} <= found.keys() <= {*scorer.metrics}
    return {name: score / 100 for name, score in found.items()}


def test_a_text_is_truncated_without_changing_the_tokenizer():
    source = tokenizer()
    long, empty = evaluator(source=source).encode([{"text": "b " * 500, "label": 2}, {"text": ""}])
    assert (long.inputs["input_ids"], long.targets) == ([0, *[3] * 6, 1], {"logits": 2})
    assert (empty.example, empty.inputs["input_ids"], empty.targets) == (1, [0, 1], {})
    assert source.truncation is None


def test_a_pair_loses_the_end_of_its_longer_text():
    (feature,) = evaluator(pair=True).encode([{"text": "a a a a a a", "text_pair": "b b"}])
    assert feature.inputs == {"input_ids": [0, 2, 2, 2, 1, 3, 3, 1], "token_type_ids": [0] * 5 + [1] * 3}
    with pytest.raises(InputError, match="at least 5"):
        evaluator(pair=True, max_seq_length=4)


def test_features_know_their_rows_in_a_long_list():
    assert [feature.example for feature in evaluator().encode([{"text": "a"}] * 2100)] == list(range(2100))


def test_targets_of_each_kind():
    some, none = evaluator(MULTI).encode([{"text": "a", "label": [0, 2]}, {"text": "a", "label": []}])
    assert [feature.targets["logits"].tolist() for feature in (some, none)] == [[1, 0, 1], [0, 0, 0]]
    assert evaluator(REGRESSION, ["score"]).encode([{"text": "a", "label": 0.0}])[0].targets == {"logits": 0}


def test_answers_are_plain_json():
    answers = [
        *decode(evaluator(), [np.log([1, 6, 1]), [1000, 0, 0]]),
        *decode(evaluator(MULTI, multi_label_threshold=0.3), [[0, -1000, np.log(3)]]),
        *decode(evaluator(REGRESSION, ["score"]), [[3.25]]),
    ]
    assert json.loads(json.dumps(answers)) == [
        {"label": "y", "score": 0.75},
        {"label": "x", "score": 1.0},
        {"labels": ["z", "x"], "scores": [0.75, 0.5]},
        {"value": 3.25},
    ]


@pytest.mark.parametrize("labels", ["xy", "vwxyz"])
def test_class_scores_match_scikit_learn(labels):
    random = np.random.default_rng(0)
    true = random.integers(len(labels), size=200)
    logits = random.normal(size=(200, len(labels))) + np.eye(len(labels))[true]
    given = logits.argmax(axis=1)
    expected = {
        "accuracy": metrics.accuracy_score(true, given),
        "macro_f1": metrics.f1_score(true, given, average="macro"),
        "mcc": metrics.matthews_corrcoef(true, given),
    } | ({"f1": metrics.f1_score(true, given)} if len(labels) == 2 else {})
    assert scores(evaluator(labels=labels), logits, true) == pytest.approx(expected)


def test_multi_label_scores_match_scikit_learn():
    random = np.random.default_rng(0)
    true = random.random((400, 3)) < [0.8, 0.3, 0.05]
    logits = random.normal(size=true.shape) + 2 * true - 1
    expected = {f"{mean}_f1": metrics.f1_score(true, logits > 0, average=mean) for mean in ("micro", "macro")}
    assert scores(evaluator(MULTI), logits, map(np.flatnonzero, true)) == pytest.approx(expected)


def test_correlations_match_scipy_with_ties():
    random = np.random.default_rng(0)
    true = random.integers(6, size=200)
    given = np.round(true + random.normal(size=200), 1)
    expected = {"spearman": stats.spearmanr(given, true)[0], "pearson": stats.pearsonr(given, true)[0]}
    assert scores(evaluator(REGRESSION, ["score"]), given[:, None], true) == pytest.approx(expected)


@pytest.mark.parametrize("value", [0.1, np.nan])
def test_a_broken_regressor_scores_zero(value):
    assert scores(evaluator(REGRESSION, ["score"]), [[value]] * 3, [1, 2, 3]) == {"spearman": 0, "pearson": 0}


@pytest.mark.parametrize(("problem_type", "labels"), [(SINGLE, "xyz"), (MULTI, "xyz"), (REGRESSION, "x")])
def test_a_model_agrees_with_itself_on_any_resample(problem_type, labels):
    scorer = evaluator(problem_type, labels)
    random = np.random.default_rng(0)
    answers = decode(scorer, random.normal(size=(40, len(labels))) - [0, 0, 99][: len(labels)])  # never "z"
    resample = scorer.tally(answers, answers)[random.integers(40, size=40)]
    assert scorer.scores(resample) == pytest.approx(dict.fromkeys(METRICS[problem_type], 100))


@pytest.mark.parametrize(("problem_type", "labels"), [(SINGLE, [1, 1, 1, 0]), (MULTI, [[1], [1], [0, 1], []])])
def test_chance_is_the_score_of_the_commonest_label(problem_type, labels):
    scorer = evaluator(problem_type)
    split = Split("dev", [{"label": label} for label in labels])
    assert scorer.label_counts(split) == {"x": 1, "y": 3, "z": 0}
    expected = {name: 100 * share for name, share in scores(scorer, [[-1, 1, -1]] * 4, labels).items()}
    assert scorer.chance(split) == pytest.approx(expected)


@pytest.mark.parametrize("labels", ["xy", "y"])
def test_the_ranking_metrics_are_scikit_learns(labels):
    random = np.random.default_rng(0)
    true = random.integers(2, size=300)
    margins = (true + random.normal(size=300)).round(1)  # with ties
    logits = np.column_stack([0 * margins, margins][-len(labels) :])
    found = scores(evaluator(labels=labels, metric="roc_auc"), logits, true)
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(true, margins))
    assert found["average_precision"] == pytest.approx(metrics.average_precision_score(true, margins))


@pytest.mark.parametrize("kind", ["recall", "precision"])
def test_a_named_labels_metric_is_scikit_learns(kind):
    random = np.random.default_rng(0)
    true, logits = random.integers(3, size=100), random.normal(size=(100, 3))
    wanted = getattr(metrics, f"{kind}_score")(true, logits.argmax(axis=1), average=None)[2]
    assert scores(evaluator(metric=f"{kind}:Z"), logits, true)[f"{kind}:Z"] == pytest.approx(wanted)
    with pytest.raises(InputError, match="no such label"):
        evaluator(metric=f"{kind}:w")
