import json

import numpy as np
import pytest
from slimline.tasks.question_answering.evaluator import Evaluator
from tokenizer_kinds import KINDS, word_piece

from compression_core import InputError

SETTINGS = {
    "max_seq_length": 32,
    "doc_stride": 128,
    "max_query_length": 64,
    "n_best_size": 20,
    "max_answer_length": 30,
    "null_score_diff_threshold": 0.0,
    "allow_no_answer": False,
    "language": "en",
}
# [CLS] who [SEP] ada met the cat [SEP]
SHORT = [{"question": "who", "context": "Ada met the cat"}]


def make(tokenizer=None, **settings):
    return Evaluator(SETTINGS | settings, tokenizer or word_piece())


def labelled(context, answer, question="who"):
    start = context.index(answer)
    span = {"answers": [answer], "start": start, "end": start + len(answer)}
    return {"question": question, "context": context} | span


def decoded(evaluator, *windows, rows=SHORT):
    logits = [tuple(np.array(side, dtype=np.float32) for side in window) for window in windows]
    return evaluator.decode(rows, evaluator.encode(rows), logits)[0]


@pytest.mark.parametrize(
    ("language", "golds", "answer", "f1", "exact_match"),
    [
        ("en", ["the black cat"], "Black cat!", 100, 100),
        ("en", ["the black cat"], "a black cat sat", 80, 0),
        ("en", ["the black cat"], "black dog", 50, 0),
        ("en", ["a dog", "the black cat"], "black cat sat", 80, 0),
        ("en", [], "", 100, 100),
        ("en", [], "cat", 0, 0),
        ("en", ["cat", "."], "", 0, 0),
        ("zh", ["北京大学"], "北京的大学", 44.44, 0),
        ("zh", ["《北京大学》"], "北京大学。", 100, 100),
        ("zh", ["Peking University校区"], "university校", 66.67, 0),
    ],
)
def test_metrics(language, golds, answer, f1, exact_match):
    evaluator = make(language=language)
    tallies = evaluator.tally([{"answer": answer}], evaluator.references([{"answers": golds}]))
    assert evaluator.scores(tallies) == pytest.approx({"f1": f1, "exact_match": exact_match}, abs=0.005)


def test_another_models_answers_serve_as_references():
    evaluator = make()
    tallies = evaluator.tally([{"answer": "cat"}, {"answer": ""}], [{"answer": "dog"}, {"answer": ""}])
    assert evaluator.scores(tallies) == {"f1": 50, "exact_match": 50}


@pytest.mark.parametrize(("stride", "firsts"), [(3, [0, 3, 6]), (4, [0, 4, 8]), (128, [0, 5])])
def test_the_stride_is_the_step_between_windows_and_skips_no_token(stride, firsts):
    tokenizer = word_piece()
    row = {"question": "who", "context": "0 1 2 3 4 5 6 7 8 9"}
    features = make(max_seq_length=9, doc_stride=stride).encode([row])
    assert [list(map(tokenizer.id_to_token, feature.inputs["input_ids"])) for feature in features] == [
        ["[CLS]", "who", "[SEP]", *"0123456789"[first : first + 5], "[SEP]"] for first in firsts
    ]
    assert features[0].inputs["token_type_ids"] == [0] * 3 + [1] * 6


def test_a_window_without_the_whole_answer_points_at_cls():
    features = make(max_seq_length=9, doc_stride=3).encode([labelled("0 1 2 3 4 5 6 7 8 9", "4 5")])
    assert [tuple(feature.targets.values()) for feature in features] == [(0, 0), (4, 5), (0, 0)]


@pytest.mark.parametrize("kind", KINDS)
def test_targets_decode_to_the_gold_answer(kind):
    evaluator = make(kind(), doc_stride=4)
    rows = [
        labelled("the cat sat " * 20 + "in new york, " + "ada met bob " * 9, "new york"),
        labelled("😀 大学在北京的哪里", "北京", question="who " * 99),
    ]
    features = evaluator.encode(rows)
    assert max(len(feature.inputs["input_ids"]) for feature in features) == 32
    logits = [
        tuple(20 * np.eye(len(feature.inputs["input_ids"]))[target] for target in feature.targets.values())
        for feature in features
    ]
    assert json.loads(json.dumps(evaluator.decode(rows, features, logits))) == [
        {"answer": row["answers"][0], "start": row["start"], "end": row["end"], "score": pytest.approx(1)}
        for row in rows
    ]


def test_the_question_is_capped():
    (feature,) = make(max_query_length=2).encode([{"question": "who met the cat", "context": "ada"}])
    assert feature.inputs["input_ids"] == word_piece().encode("who met", "ada").ids


@pytest.mark.parametrize(
    ("settings", "answer"),
    [
        ({}, "Ada met the cat"),
        ({"max_answer_length": 2}, "the cat"),
        ({"n_best_size": 1}, "Ada met the cat"),  # the question's own token is best, so the search widens
        ({"n_best_size": 3, "max_answer_length": 1}, "Ada"),
    ],
)
def test_decoding_stays_in_the_context_and_honours_the_options(settings, answer):
    starts, ends = [0, 9, 0, 5, 0, 4, 3.5, 0], [0, 9, 0, 1, 0, 0, 5, 0]
    assert decoded(make(**settings), (starts, ends))["answer"] == answer


@pytest.mark.parametrize(
    ("allowed", "threshold", "answer"), [(True, 0, ""), (True, 1.9, ""), (True, 2, "cat"), (False, 0, "cat")]
)
def test_no_answer_needs_the_least_cls_score_to_clear_the_threshold(allowed, threshold, answer):
    evaluator = make(max_seq_length=6, allow_no_answer=allowed, null_score_diff_threshold=threshold)
    first, second = [9, 0, 0, 1, 0, 0], [4, 0, 0, 0, 3, 0]
    assert decoded(evaluator, (first, first), (second, second))["answer"] == answer


def test_an_empty_context_has_no_answer():
    answer = decoded(make(), ([0] * 4, [0] * 4), rows=[{"question": "who", "context": "\u200b"}])
    assert (answer["answer"], answer["start"]) == ("", None)


def test_a_length_with_no_room_is_rejected():
    with pytest.raises(InputError, match="--max_seq_length is 4"):
        make(max_seq_length=4)
