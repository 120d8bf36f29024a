"""Every task gives the model the ids that its tokenizer gives for the user's text."""

from types import SimpleNamespace

import numpy as np
import pytest
from slimline.tasks.intent_and_slots import evaluator as intents
from slimline.tasks.sequence_classification import evaluator as classifying
from slimline.tasks.sequence_classification.data import row_from_text
from slimline.tasks.token_classification import compress_token_cls
from slimline.tasks.token_classification import evaluator as tagging
from task_building import write
from tokenizer_kinds import KINDS, byte_level, sentence_piece, word_piece

from compression_core.data.words import text_row, words_of, words_row
from compression_core.task import IGNORED

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
DROPPED = ["\u200b", "\u00ad", "\ufffd", "\x07", ""]
TEXTS = [
    "\u200b ada \u00ad met \ufffd bob",
    "a\u00adda met bob, in (new york).",
    " cafe\u0301  5€ hi😀\n",
    "北京的ada [SEP] who's",
]


def tagger(tokenizer, length=64):
    settings = {"id2label": dict(enumerate(TAGS)), "tag_scheme": None, "max_seq_length": length, "whole_texts": True}
    return tagging.Evaluator(settings, tokenizer)


def slot_filler(tokenizer):
    settings = {"intent_labels": ["a", "b"], "slot_labels": TAGS, "max_seq_length": 64, "whole_texts": True}
    return intents.Evaluator(settings, tokenizer)


def found(row, by_token, tokenizer=None):
    """Return the entities' texts when the model gives these tags to these tokens, and O to the others."""
    tokenizer = tokenizer or word_piece()
    evaluator = tagger(tokenizer)
    (feature,) = evaluator.encode([row])
    tags = [TAGS.index(by_token.get(tokenizer.id_to_token(token), "O")) for token in feature.inputs["input_ids"]]
    return [entity["text"] for entity in evaluator.decode([row], [feature], [(np.eye(5)[tags],)])[0]["entities"]]


@pytest.mark.parametrize("make", [tagger, slot_filler])
@pytest.mark.parametrize("kind", KINDS)
def test_raw_text_is_tokenised_whole(kind, make):
    features = make(kind()).encode([*map(text_row, TEXTS)])
    assert [feature.inputs["input_ids"] for feature in features] == [kind().encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("make", [tagger, slot_filler])
@pytest.mark.parametrize("word", DROPPED)
def test_a_dropped_word_is_no_token(word, make):
    (feature,) = make(word_piece()).encode([words_row([word, "ada", word, "met", word])])
    assert (feature.inputs["input_ids"], feature.read) == (word_piece().encode("ada met").ids, [1, 2])


@pytest.mark.parametrize("as_row", [words_row, lambda words: text_row(" ".join(words))])
@pytest.mark.parametrize("word", DROPPED)
def test_a_dropped_word_starts_ends_and_breaks_no_entity(word, as_row):
    row = as_row([word, "ada", word, "in", "new", word, "york", word])
    assert found(row, {"[CLS]": "B-PER", "ada": "I-PER", "new": "B-LOC", "york": "I-LOC"}) == [
        "ada",
        f"new {word} york",
    ]


def test_gold_entities_pass_over_dropped_words_too():
    row = words_row(["who", "\u200b", "ada", "\u200b", "new", "\u200b", "york", "\u200b"])
    row["tags"] = ["B-PER", "B-PER", "I-PER", "I-PER", "B-LOC", "O", "I-LOC", "B-PER"]
    evaluator = tagger(word_piece())
    assert [one["text"] for one in evaluator.references([row])[0]["entities"]] == ["who", "ada", "new \u200b york"]
    assert evaluator.encode([row])[0].targets["logits"] == [IGNORED, 1, 1, 3, 4, IGNORED]


def test_a_word_with_a_soft_hyphen_is_one_entity():
    assert found(text_row("a\u00adda met"), {"ada": "B-PER"}) == ["a\u00adda"]
    assert found(text_row("b\u200bob met"), {"b": "B-PER", "##o": "B-LOC"}) == ["b\u200bob"]
    assert words_of(text_row("b\u00adob")) == ["b\u00adob"]


def test_a_space_token_is_the_first_of_its_word_in_raw_text_as_in_a_list():
    raw, listed = tagger(sentence_piece()).encode([text_row("bob met bob"), words_row(["bob", "met", "bob"])])
    assert raw.read == listed.read == [1, 5, 6]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_raw_text_has_each_word_read_once(kind):
    features = tagger(kind(), 12).encode([text_row(" " * 40 + "bob met ada, " * 20)])
    assert sum(len(feature.read) for feature in features) == 80
    assert max(len(feature.inputs["input_ids"]) for feature in features) == 12


def test_a_word_without_a_gold_tag_is_not_scored():
    row = words_row(["ada", "met", "new"]) | {"tags": ["B-PER", None, "O"]}
    assert found(row, {"ada": "B-PER", "met": "B-LOC"}) == ["ada"]


@pytest.mark.parametrize(
    "texts",
    [
        *([text] for text in TEXTS),
        [" " * 3000 + "\u200b" * 3000 + "ada met"],
        ["z" * 3000 + " ada met"],
        ["ada met " * 2000],
        ["ada " * 420, "the cat " * 80],
        ["ada " * 150, "the cat " * 210],
        ["who", "the cat " * 900],
    ],
    ids=lambda texts: str([*map(len, texts)]),
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_classifier_reads_the_text_as_it_is(kind, texts):
    settings = {"problem_type": "regression", "id2label": {"0": "a"}, "pair": len(texts) == 2, "max_seq_length": 16}
    (feature,) = classifying.Evaluator(settings, kind()).encode([row_from_text(texts, settings)])
    reference = kind()
    reference.enable_truncation(16)
    assert feature.inputs["input_ids"] == reference.encode(*texts).ids


def test_a_new_head_reads_a_raw_texts_first_word_as_it_was_trained_to(tmp_path):
    source = SimpleNamespace(name="model", head_kind=None, tokenizer=byte_level(), default_length=64)
    path = str(write(tmp_path / "a.txt", "a B-PER\nmet O\n\nbob B-PER\nsat O\n"))
    options = compress_token_cls.OPTIONS(output_dir="out", train_file=path, dev_file=path)
    task = compress_token_cls.build_task(options, source)
    trained, served = task.evaluator.encode([task.splits.train.rows[0], text_row("a met")])
    assert trained.inputs["input_ids"] == served.inputs["input_ids"] == source.tokenizer.encode("a met").ids
    assert trained.read == served.read


def test_a_folder_without_whole_texts_reads_raw_text_word_by_word():
    settings = {"id2label": dict(enumerate(TAGS)), "tag_scheme": None, "max_seq_length": 64}
    (feature,) = tagging.Evaluator(settings, byte_level()).encode([text_row("ada (york)")])
    assert feature.inputs["input_ids"] == byte_level().encode(" ada ( york )").ids


def test_a_symbol_that_the_tokenizer_joins_to_a_word_stays_in_its_entity():
    tokenizer = word_piece()
    vocabulary = tokenizer.get_vocab()
    tokenizer.model = type(tokenizer.model)(vocabulary | {"##€": len(vocabulary)}, unk_token="[UNK]")
    evaluator, rows = tagger(tokenizer), [text_row("5€ in")]
    (answer,) = evaluator.decode(rows, evaluator.encode(rows), [(np.eye(5)[[0, 1, 0, 0, 0]],)])
    assert [entity["text"] for entity in answer["entities"]] == ["5€"]
