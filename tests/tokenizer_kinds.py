"""One small tokenizer of each kind, set up as BERT's, RoBERTa's and XLM-RoBERTa's are."""

import string

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = ["ada", "met", "in", "new", "york", "who", "play", "jazz", "the", "cat", "sat"]
CHARACTERS = [*string.ascii_lowercase, *string.digits, *".,?'-", *"北京的大学在哪里"]


def word_piece():
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *CHARACTERS, *(f"##{one}" for one in CHARACTERS)]
    tokenizer = Tokenizer(models.WordPiece(_numbered(names), unk_token="[UNK]"))
    tokenizer.add_special_tokens(names[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def byte_level():
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    names = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(_numbered(names), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return tokenizer


def sentence_piece():
    names = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), *CHARACTERS]
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return tokenizer


KINDS = [word_piece, byte_level, sentence_piece]


def _numbered(names):
    return {name: index for index, name in enumerate(names)}
