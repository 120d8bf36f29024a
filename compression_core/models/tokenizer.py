"""Make a `tokenizers.Tokenizer` from whichever files a model came with."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from compression_core.errors import InputError
from compression_core.models.config import read_json

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spm_cased_simp_sampled.model",
)
BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "unk": "[UNK]", "mask": "[MASK]"}
ROBERTA_TOKENS = {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}

Settings = Mapping[str, Any]


def read_tokenizer(folder: Path) -> tuple[Tokenizer, str | None]:
    """Return the folder's tokenizer, with neither truncation nor padding, and its padding token if named."""
    settings = {
        **_optional(folder / "special_tokens_map.json"),
        **_optional(folder / "tokenizer_config.json"),
    }
    readers = {
        "tokenizer.json": _whole,
        "sentencepiece.bpe.model": _sentencepiece,
        "merges.txt": _byte_pairs,
        "vocab.txt": _word_pieces,
    }
    path = next((folder / name for name in readers if (folder / name).is_file()), None)
    if path is None:
        raise InputError(
            f"{folder} has no tokenizer (tokenizer.json, vocab.txt, vocab.json with merges.txt, or "
            "sentencepiece.bpe.model); save the model's tokenizer into that folder"
        )
    try:
        tokenizer = readers[path.name](path, settings)
        _add_tokens(tokenizer, path, settings)
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(
            f"{path} is not a readable tokenizer ({error}); copy it, and the files beside it, again"
        ) from error
    return finished(tokenizer, str(path), settings), _text(settings.get("pad_token"))


def finished(tokenizer: Tokenizer, origin: str, settings: Settings) -> Tokenizer:
    """Turn truncation and padding off, and see that texts and pairs get their special tokens."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if tokenizer.num_special_tokens_to_add(is_pair=False):
        return tokenizer
    tokens = special_tokens(tokenizer, settings)
    if not {"cls", "sep"} <= tokens.keys():
        raise InputError(
            f"{origin} has neither [CLS] and [SEP] nor <s> and </s>; name its own as cls_token and "
            "sep_token in tokenizer_config.json"
        )
    cls, sep = ((tokens[role], tokenizer.token_to_id(tokens[role])) for role in ("cls", "sep"))
    if isinstance(tokenizer.model, models.WordPiece) or cls[0] == BERT_TOKENS["cls"]:
        tokenizer.post_processor = processors.BertProcessing(sep, cls)
    else:
        byte_level = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
        prefix_space = bool(settings.get("add_prefix_space"))
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls, byte_level, prefix_space)
    return tokenizer


def lower_casing(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy that lower-cases text. It does to accents what it did before."""
    result = Tokenizer.from_str(tokenizer.to_str())
    normalizer = result.normalizer
    if not isinstance(normalizer, normalizers.BertNormalizer):
        lower = normalizers.Lowercase()
        result.normalizer = lower if normalizer is None else normalizers.Sequence([lower, normalizer])
    elif not normalizer.lowercase:
        normalizer.strip_accents, normalizer.lowercase = bool(normalizer.strip_accents), True
    return Tokenizer.from_str(result.to_str())  # added tokens are normalised on loading


def table_rows(tokenizer: Tokenizer) -> int:
    """Return how many rows a word table needs for this tokenizer, whose ids may have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def padding_id(tokenizer: Tokenizer, pad_token: str | None, fallback: int) -> int:
    """Return the id of the tokenizer's padding token."""
    token = special_tokens(tokenizer, {"pad_token": pad_token}).get("pad")
    return fallback if token is None else tokenizer.token_to_id(token)


def uses_token_types(tokenizer: Tokenizer) -> bool:
    """Return whether the second text of a pair has a type of its own."""
    return any(tokenizer.encode("a", "a").type_ids)


def _whole(path: Path, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(path))
    # As in `transformers`, tokenizer_config.json has the last word.
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer) and "do_lower_case" in settings:
        tokenizer.normalizer = _bert_normalizer(settings)
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
        if isinstance(tokenizer.post_processor, processors.RobertaProcessing):
            tokenizer.post_processor.add_prefix_space = bool(settings["add_prefix_space"])
    return tokenizer


def _word_pieces(path: Path, settings: Settings) -> Tokenizer:
    if (path.parent / "spm_cased_simp_sampled.model").is_file():
        raise InputError(
            f"{path.parent} has the dictionary-based tokenizer of the first ERNIE-Tiny, which is not "
            "supported; use a later ERNIE, such as ernie-3.0-nano-zh"
        )
    # Not `splitlines`: some vocabularies have Unicode's other line separators as tokens.
    lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    unknown = _text(settings.get("unk_token")) or BERT_TOKENS["unk"]
    if unknown not in vocabulary:
        raise ValueError(f"it lacks {unknown}")
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = _bert_normalizer(settings)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _bert_normalizer(settings: Settings) -> normalizers.Normalizer:
    return normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )


def _byte_pairs(path: Path, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(path.with_name("vocab.json")), str(path)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(path: Path, settings: Settings) -> Tokenizer:
    """Return XLM-RoBERTa's tokenizer: a unigram model, with four special tokens in place of its own three."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if not model.pieces or model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ValueError("it is not a unigram model")
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [*((piece.piece, piece.score) for piece in model.pieces[3:]), ("<mask>", 0.0)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    if table := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, path: Path, settings: Settings) -> None:
    """Add the tokens that are never split: the special ones, and any that were added for fine-tuning."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    special = [*special_tokens(tokenizer, settings).values()]
    special += map(str, map(_text, settings.get("additional_special_tokens") or ()))
    added = {index: {"content": text} for text, index in _optional(path.with_name("added_tokens.json")).items()}
    added |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    for index, token in sorted(added.items()):
        text = token["content"]
        if text in known:
            continue
        flags: dict[str, Any] = {"special": text in special, "normalized": text not in special}
        flags |= {key: token[key] for key in (*flags, "single_word", "lstrip", "rstrip") if key in token}
        tokenizer.add_tokens([AddedToken(text, **flags)])
        known.add(text)
        if tokenizer.token_to_id(text) != index:
            raise InputError(
                f'{path.parent}: the added token "{text}" has the id {index}, which does not follow on from '
                f"{path.name}; save the model's tokenizer into that folder again"
            )
    for text in special:
        if text not in known and tokenizer.token_to_id(text) is not None:
            swallows_space = text == ROBERTA_TOKENS["mask"]
            tokenizer.add_tokens([AddedToken(text, special=True, normalized=False, lstrip=swallows_space)])


def special_tokens(tokenizer: Tokenizer, settings: Settings) -> dict[str, str]:
    """Return the special tokens that the vocabulary has, by role."""
    tokens = {}
    for role in BERT_TOKENS:
        for text in (_text(settings.get(f"{role}_token")), BERT_TOKENS[role], ROBERTA_TOKENS[role]):
            if text and tokenizer.token_to_id(text) is not None:
                tokens[role] = text
                break
    return tokens


def _text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, Mapping) else token


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
