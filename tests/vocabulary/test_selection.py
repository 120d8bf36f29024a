"""Which tokens stay, and what the cut tokenizer makes of text."""

import string
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import sentences
from tiny import published
from tokenizer_kinds import KINDS, byte_level, word_piece
from tokenizers import AddedToken, Tokenizer, decoders, models, trainers

from compression_core.errors import InputError
from slimline.vocabulary.effect import describe_effect
from slimline.vocabulary.pieces import Pieces
from slimline.vocabulary.selection import choose_tokens
from slimline.vocabulary.tokenizer import cut_tokenizer

CORPUS = ["ada met the cat", "the cat sat", "the cat sat in york"]


def cut(tokenizer, corpus, size):
    pieces = Pieces(tokenizer)
    kept = choose_tokens(pieces, Counter(i for text in corpus for i in tokenizer.encode(text).ids), size)
    assert len(kept) <= size
    return pieces, kept, cut_tokenizer(pieces, kept)


def smallest(tokenizer, corpus=CORPUS):
    """Return the least budget, as the refusal of a smaller one names it."""
    with pytest.raises(InputError, match="give at least") as refusal:
        cut(tokenizer, corpus, 3)
    return int(str(refusal.value).split()[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_the_corpus_keeps_its_tokens_and_pairs_their_markers(kind):
    tokenizer = kind()
    _, kept, small = cut(tokenizer, CORPUS, smallest(tokenizer) + 8)
    assert small.get_vocab_size() == len(kept) < tokenizer.get_vocab_size()
    for pair in zip(CORPUS, reversed(CORPUS), strict=True):
        before, after = tokenizer.encode(*pair), small.encode(*pair)
        assert [kept[index] for index in after.ids] == before.ids
        assert (after.type_ids, after.offsets) == (before.type_ids, before.offsets)


@pytest.mark.parametrize("kind", KINDS)
@given(text=st.text(sorted(set("".join(CORPUS))), max_size=30))
def test_any_text_in_the_corpus_alphabet_tokenises_at_the_least_budget(kind, text):
    pieces, kept, small = cut(kind(), CORPUS, smallest(kind()))
    encoding = small.encode(text, add_special_tokens=False)
    assert pieces.unknown not in [kept[index] for index in encoding.ids]
    assert "".join(encoding.tokens).translate(dict.fromkeys(map(ord, "#Ġ▁"))) == text.replace(" ", "")


def test_the_commonest_words_stay_with_ties_by_id():
    _, _, small = cut(word_piece(), CORPUS, smallest(word_piece()) + 4)
    assert {token for token in small.get_vocab() if token.isalpha() and len(token) > 1} == {"the", "cat", "sat", "ada"}


def test_extra_room_goes_to_the_corpus_script():
    _, _, small = cut(word_piece(), CORPUS, 1000)
    assert "jazz" in small.get_vocab()
    assert "北" not in small.get_vocab()


@pytest.mark.parametrize("extra", [0, 7, 30, 60])
def test_a_merged_token_stays_only_with_its_parts(extra):
    tokenizer = byte_level()
    alphabet = [token for token in tokenizer.get_vocab() if len(token) == 1]
    special = ["<s>", "<pad>", "</s>"]
    tokenizer.train_from_iterator(
        sentences(200), trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    _, kept, small = cut(tokenizer, sentences(20, seed=1), 259 + extra)
    assert len(kept) == 259 + extra
    for word in set(" ".join(sentences(200)).split()):
        before = tokenizer.encode(f" {word}").ids
        if set(before) <= set(kept):
            assert [kept[index] for index in small.encode(f" {word}").ids] == before


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_get_their_new_ids(kind):
    tokenizer = kind()
    tokenizer.add_tokens(["neverseen", "covid"])
    tokenizer.add_special_tokens([AddedToken("[E1]", special=True)])
    corpus = ["covid " * 99, *CORPUS]
    _, kept, small = cut(tokenizer, corpus, smallest(tokenizer, corpus) + 2)
    assert small.token_to_id("neverseen") is None
    assert [kept[index] for index in small.encode("[E1]covid").ids] == tokenizer.encode("[E1]covid").ids


def test_the_unknown_rate_leaves_out_the_markers():
    tokenizer = word_piece()
    pieces, kept, small = cut(tokenizer, CORPUS, smallest(tokenizer) + 2)
    texts = [(tokenizer.encode(text).ids, small.encode(text).ids) for text in ("the jazz cat €", "the")]
    effect = describe_effect(pieces, kept, texts, "dev")
    assert (effect["unknown_rate_before"], effect["unknown_rate_after"], effect["changed_texts"]) == (0.2, 0.4, 0.5)


def test_another_kind_of_tokenizer_is_refused():
    with pytest.raises(InputError, match="WordLevel tokenizer cannot be cut"):
        Pieces(Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))


def test_robertas_own_tokenizer_loses_no_character():
    tokenizer = published("FacebookAI/roberta-base").tokenizer
    corpus = sentences(50)
    _, kept, small = cut(tokenizer, corpus, 1000)
    for text in [*corpus, "a <mask> film"]:
        if set(before := tokenizer.encode(text).ids) <= set(kept) or text in corpus:
            assert [kept[index] for index in small.encode(text).ids] == before
    strange = f"Zürich 北京 🙂 {string.printable}"
    assert decoders.ByteLevel().decode(small.encode(strange, add_special_tokens=False).tokens) == strange
