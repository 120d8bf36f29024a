"""A pretrained encoder, moved onto another model's tokenizer."""

import numpy as np
import pytest
from jobs import assert_equal, sentences
from tiny import WORDS, encode, head_of, tiny_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.models.students import student_of, token_pieces


def last_states(model, texts):
    with model.tracing() as trace:
        model.at_every_position(encode(model.source, texts))
    return trace.states[-1].numpy()


@pytest.mark.parametrize(
    ("family", "students_family"),
    [
        ("distilbert", "bert"),
        ("bert", "roberta"),
        ("roberta", "ernie"),
        ("ernie", "electra"),
        ("electra", "distilbert"),
    ],
)
def test_it_encodes_the_originals_ids_as_it_did_its_own_and_reloads(tmp_path, family, students_family):
    original = tiny_model(tmp_path, family)
    pretrained = tiny_model(tmp_path, students_family, None, layers=1, hidden=16, words=WORDS[::-1], seed=3)
    student, texts = student_of(original, pretrained), sentences(5)
    assert (
        encode(original.source, texts)["input_ids"].tolist() != encode(pretrained.source, texts)["input_ids"].tolist()
    )
    assert_equal(last_states(student, texts), last_states(pretrained, texts), 1e-4)

    save_checkpoint(student, tmp_path)
    source, inputs = open_source(str(tmp_path)), encode(original.source, texts)
    assert_equal(load_model(source, head_of(source))(inputs)[0], student(inputs)[0])


def word_pieces(tokens, lowercase):
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens.split())}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    ends = [(token, tokenizer.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
    tokenizer.post_processor = processors.BertProcessing(*ends)
    return tokenizer


def test_a_token_takes_the_students_pieces_and_keeps_its_case():
    cased = word_pieces("[UNK] [CLS] [SEP] a Paris PARIS parish ##H", lowercase=False)
    pieces, cases = token_pieces(cased, word_pieces("paris ##h h a [SEP] [CLS] [UNK]", lowercase=True))
    assert pieces[1:] == [[5], [4], [3], [0], [0], [0, 1], [1]]
    assert np.array_equal(cases[3:7], [[0, 0], [1, 0], [1, 1], [0, 0]])


def test_a_trained_student_of_the_same_family_keeps_its_head(tmp_path):
    original, trained = tiny_model(tmp_path, layers=3), tiny_model(tmp_path, layers=1, hidden=16, seed=1)
    inputs = encode(original.source, ["a good film", ("who lives in paris", "anna")])
    np.testing.assert_allclose(student_of(original, trained)(inputs), trained(inputs), atol=1e-5)
