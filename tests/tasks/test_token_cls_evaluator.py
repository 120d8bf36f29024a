import json
import random

import numpy as np
import pytest
from seqeval.metrics import classification_report
from slimline.tasks.token_classification.evaluator import Evaluator
from tokenizer_kinds import KINDS, word_piece

from compression_core.data.chunks import TagSet, standard_tags
from compression_core.data.words import text_row, words_of, words_row
from compression_core.task import IGNORED

IOB = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
BIOES = [*IOB, "E-PER", "S-PER", "E-LOC", "S-LOC"]


def make(labels=IOB, tokenizer=None, length=32):
    settings = {"id2label": dict(enumerate(labels)), "tag_scheme": None, "max_seq_length": length}
    return Evaluator(json.loads(json.dumps(settings)), tokenizer or word_piece())


def row(words, tags):
    return words_row(words.split(" ")) | {"tags": tags.split()}


def perfect_answers(evaluator, rows):
    """Decode logits that are right where there is a target, and claim an entity everywhere else."""
    features = evaluator.encode(rows)
    targets = [np.array(feature.targets["logits"]) for feature in features]
    return evaluator.decode(rows, features, [(np.eye(9)[np.where(t == IGNORED, 1, t)],) for t in targets])


def scores(evaluator, found, wanted):
    return evaluator.scores(evaluator.tally(evaluator.references(found), evaluator.references(wanted)))


def test_one_right_chunk_of_two():
    found = scores(make(), [row("a b c d", "B-PER O O B-LOC")], [row("a b c d", "B-PER I-PER O B-LOC")])
    assert found == {"f1": 50, "precision": 50, "recall": 50, "macro_f1": 50, "f1_LOC": 100, "f1_PER": 0}


def test_a_chunk_may_open_with_an_inner_tag():
    assert make().references([row("in new york", "O I-PER I-PER")]) == [
        {"entities": [{"type": "PER", "text": "new york", "start": 3, "end": 11}]}
    ]


def test_no_chunks_at_all_score_zero():
    assert set(scores(make(), [row("a", "O")], [row("a", "O")]).values()) == {0}


@pytest.mark.parametrize("labels", [IOB, BIOES])
def test_scores_equal_seqevals(labels):
    draw = random.Random(0)
    wanted = [draw.choices(labels, k=draw.randint(1, 12)) for _ in range(200)]
    found = [[tag if draw.random() < 0.8 else draw.choice(labels) for tag in tags] for tags in wanted]
    ours = scores(make(labels), *([words_row(["a"] * len(t)) | {"tags": t} for t in side] for side in (found, wanted)))
    theirs = classification_report(wanted, found, output_dict=True)
    micro = theirs["micro avg"]
    assert {name: score / 100 for name, score in ours.items()} == pytest.approx(
        {"f1": micro["f1-score"], "precision": micro["precision"], "recall": micro["recall"]}
        | {"macro_f1": theirs["macro avg"]["f1-score"]}
        | {f"f1_{kind}": theirs[kind]["f1-score"] for kind in ("PER", "LOC")}
    )


def test_a_word_is_labelled_at_its_first_sub_word():
    (feature,) = make().encode([row("bob met ada", "B-PER O B-LOC")])
    assert feature.targets["logits"] == [IGNORED, 1, IGNORED, IGNORED, 0, 3, IGNORED]


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_tokenised_as_in_running_text(kind):
    (feature,) = make(tokenizer=kind()).encode([words_row(["ada", "met", "bob"])])
    assert feature.inputs["input_ids"] == kind().encode(" ada met bob").ids
    assert feature.targets == {}


@pytest.mark.parametrize("kind", KINDS)
def test_words_that_tokenise_to_nothing_keep_their_tags(kind):
    evaluator = make(tokenizer=kind())
    rows = [row("\u200b ada  met \ufe0f", "B-PER I-PER O O B-LOC"), words_row([]) | {"tags": []}]
    assert perfect_answers(evaluator, rows) == evaluator.references(rows)


@pytest.mark.parametrize("length", [4, 9, 32])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_sentence_is_split_and_every_word_is_read_once(kind, length):
    evaluator = make(tokenizer=kind(), length=length)
    rows = [row(" ".join([f"bob met {'z' * 40} new york"] * 9), "B-PER O O B-LOC I-LOC " * 9), row("a", "O")]
    features = evaluator.encode(rows)
    assert max(len(feature.inputs["input_ids"]) for feature in features) == length
    assert sum(target != IGNORED for feature in features for target in feature.targets["logits"]) == 46
    assert perfect_answers(evaluator, rows) == evaluator.references(rows)


SPELLINGS = {
    "IOB1": "I-PER I-PER I-PER B-PER O I-LOC I-PER",
    "IOB2": "B-PER I-PER I-PER B-PER O B-LOC B-PER",
    "BIOES": "B-PER I-PER E-PER S-PER O S-LOC S-PER",
}


@pytest.mark.parametrize("data", SPELLINGS)
@pytest.mark.parametrize("model", SPELLINGS)
def test_schemes_convert_by_chunks(data, model):
    ids = TagSet(BIOES, model).label_ids(SPELLINGS[data].split())
    assert [BIOES[index] for index in ids] == SPELLINGS[model].split()


@pytest.mark.parametrize(
    ("labels", "scheme"), [(IOB, "IOB2"), (BIOES, "BIOES"), (["O", "I-PER", "B-LOC", "I-LOC"], "IOB1")]
)
def test_the_scheme_follows_from_the_labels(labels, scheme):
    assert TagSet(labels).scheme == scheme


@pytest.mark.parametrize(
    ("names", "standard"),
    [
        ("o b-per I_per", "O B-per I-per"),
        ("B-creative-work U-X L-X M-X", "B-creative-work S-X E-X I-X"),
        ("O P-B P-I A1-B", "O B-P I-P B-A1"),
        ("O PER LOC", "O I-PER I-LOC"),
        ("NOUN VERB", "S-NOUN S-VERB"),
        ("B M E S", "B-chunk I-chunk E-chunk S-chunk"),
        ("PAD O B-X", "O B-X"),
    ],
)
def test_tags_in_other_spellings(names, standard):
    assert list(standard_tags(names.split()).values()) == standard.split()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("  Jean-Luc's in the U.S., isn't he?", "Jean-Luc 's in the U.S. , isn't he ?"),
        ("😀 1,000.5 (AT&T)", "😀 1,000.5 ( AT&T )"),
        ("我在IBM北京。", "我 在 IBM 北 京 。"),
        ("नई दिल्ली", "नई दिल्ली"),
        (" ", ""),
    ],
)
def test_words_of_raw_text(text, words):
    assert words_of(text_row(text)) == words.split()


def test_entities_point_into_the_users_own_text():
    evaluator, rows = make(), [text_row("😀 in  New\tYork!")]
    logits = np.eye(5)[[0, 0, 0, 3, 4, 0, 0]]
    assert evaluator.decode(rows, evaluator.encode(rows), [(logits,)]) == [
        {"entities": [{"type": "LOC", "text": "New\tYork", "start": 6, "end": 14}]}
    ]
