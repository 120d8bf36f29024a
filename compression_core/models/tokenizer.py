"""Make a `tokenizers.Tokenizer` from whichever files a model came with."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from compression_core.errors import InputError
from compression_core.models.tokenizer_config import (
    BYTE_PAIRS,
    CLASSES,
    DEBERTA_PIECES,
    SENTENCEPIECE,
    SETTINGS_FILES,
    WHOLE,
    WORD_PIECES,
    Settings,
    TokenizerConfig,
    named_tokens,
    read_settings,
    token_text,
    tokenizer_config,
)

VOCABULARY_FILES = (WHOLE, SENTENCEPIECE, BYTE_PAIRS, WORD_PIECES, DEBERTA_PIECES)
TOKENIZER_FILES = (*SETTINGS_FILES, *VOCABULARY_FILES, "vocab.json", "spm_cased_simp_sampled.model")
BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "unk": "[UNK]", "mask": "[MASK]"}
ROBERTA_TOKENS = {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
_FLAGS = ("special", "normalized", "single_word", "lstrip", "rstrip")


def read_tokenizer(folder: Path, config: Settings | None = None) -> tuple[Tokenizer, TokenizerConfig]:
    """Return the tokenizer in `folder` as transformers builds it for a model with that `config`.

    It has neither truncation nor padding.
    """
    readers = {WHOLE: _whole, SENTENCEPIECE: _sentencepiece, BYTE_PAIRS: _byte_pairs, WORD_PIECES: _word_pieces}
    readers[DEBERTA_PIECES] = _deberta_pieces
    path = folder / SETTINGS_FILES[0]
    try:
        settings = read_settings(folder, config or {})
        names = [name for name in (WHOLE, CLASSES[settings["class"]], *readers) if (folder / name).is_file()]
        if not names:
            raise InputError(
                f"{folder} has no tokenizer (tokenizer.json, vocab.txt, vocab.json with merges.txt, or "
                "a SentencePiece model); save the model's tokenizer into that folder"
            )
        path = folder / names[0]
        tokenizer = readers[path.name](path, settings)
        _add_tokens(tokenizer, path, settings, (config or {}).get("vocab_size", 0))
        kept = tokenizer_config(folder, settings, tokenizer.truncation, tokenizer.padding)
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(
            f"{path} is not a readable tokenizer ({error}); copy it, and the files beside it, again"
        ) from error
    if path.name != WHOLE:
        tokenizer.post_processor = _post_processor(tokenizer, path, settings)
    tokenizer = finished(tokenizer, str(path))
    return lower_casing(tokenizer) if settings["sentence_bert"].get("do_lower_case") else tokenizer, kept


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Write `tokenizer.json`. The library's own `save` would hide a full disk in a bare exception."""
    (folder / WHOLE).write_text(tokenizer.to_str(), "utf-8")


def finished(tokenizer: Tokenizer, origin: str) -> Tokenizer:
    """Turn truncation and padding off, and refuse a tokenizer that gives no special tokens or random ones."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if not tokenizer.num_special_tokens_to_add(is_pair=False):
        raise InputError(
            f"{origin} has no post_processor that adds special tokens, such as [CLS] and [SEP], which is not "
            "supported; if the model was trained with them, give the tokenizer one"
        )
    if getattr(tokenizer.model, "dropout", None):
        raise InputError(f"{origin} has BPE dropout, so it splits text at random; set its model's dropout to null")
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
    """Return how many rows an embedding matrix needs for this tokenizer, whose ids may have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def _whole(path: Path, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(path))
    # A class sets these from tokenizer_config.json, or else to its own defaults, whatever tokenizer.json says.
    built_from = CLASSES[settings["class"]]
    if built_from == WORD_PIECES and isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        tokenizer.normalizer = _bert_normalizer(settings, tokenizer.normalizer.clean_text)
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        if built_from == BYTE_PAIRS or ("add_prefix_space" in settings and not settings["version_5"]):
            tokenizer.pre_tokenizer.add_prefix_space = bool(settings.get("add_prefix_space"))
        if built_from == BYTE_PAIRS and isinstance(tokenizer.post_processor, processors.RobertaProcessing):
            tokenizer.post_processor = _post_processor(tokenizer, path, settings)
    if built_from == SENTENCEPIECE and settings["version_5"]:
        tokenizer.pre_tokenizer = _metaspace(settings)
    return tokenizer


def _post_processor(tokenizer: Tokenizer, path: Path, settings: Settings) -> processors.PostProcessor:
    tokens = special_tokens(tokenizer, settings)
    if not {"cls", "sep"} <= tokens.keys():
        raise InputError(
            f"{path} has neither [CLS] and [SEP] nor <s> and </s>; name its own as cls_token and "
            "sep_token in tokenizer_config.json"
        )
    cls, sep = ((tokens[role], tokenizer.token_to_id(tokens[role])) for role in ("cls", "sep"))
    if isinstance(tokenizer.model, models.WordPiece) or path.name == DEBERTA_PIECES:
        return processors.BertProcessing(sep, cls)
    trims = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and settings.get("trim_offsets", True)
    return processors.RobertaProcessing(sep, cls, bool(trims), bool(settings.get("add_prefix_space")))


def _word_pieces(path: Path, settings: Settings) -> Tokenizer:
    if (path.parent / "spm_cased_simp_sampled.model").is_file():
        raise InputError(
            f"{path.parent} has the dictionary-based tokenizer of the first ERNIE-Tiny, which is not "
            "supported; use a later ERNIE, such as ernie-3.0-nano-zh"
        )
    # Not `splitlines`: some vocabularies have Unicode's other line separators as tokens.
    lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    unknown = token_text(settings.get("unk_token")) or BERT_TOKENS["unk"]
    if unknown not in vocabulary:
        raise ValueError(f"it lacks {unknown}")
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = _bert_normalizer(settings)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _bert_normalizer(settings: Settings, clean_text: bool = True) -> normalizers.Normalizer:
    return normalizers.BertNormalizer(
        clean_text=clean_text,
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )


def _byte_pairs(path: Path, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(path.with_name("vocab.json")), str(path)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _unigram_model(path: Path) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if not model.pieces or model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ValueError("it is not a unigram model")
    return model


def _deberta_pieces(path: Path, settings: Settings) -> Tokenizer:
    model = _unigram_model(path)
    tokenizer = Tokenizer(models.Unigram([(p.piece, p.score) for p in model.pieces], model.trainer_spec.unk_id))
    steps = [*[normalizers.Lowercase()] * bool(settings.get("do_lower_case")), normalizers.Strip()]
    steps += map(normalizers.Precompiled, filter(None, [model.normalizer_spec.precompiled_charsmap]))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(" {2,}"), " ")])
    splitters = [pre_tokenizers.Punctuation()] * bool(settings.get("split_by_punct"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitters, pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _sentencepiece(path: Path, settings: Settings) -> Tokenizer:
    """Return XLM-RoBERTa's tokenizer: a unigram model, with four special tokens in place of its own three."""
    model = _unigram_model(path)
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [*((piece.piece, piece.score) for piece in model.pieces[3:]), ("<mask>", 0.0)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    if table := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    tokenizer.pre_tokenizer = _metaspace(settings)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _metaspace(settings: Settings) -> pre_tokenizers.PreTokenizer:
    scheme = "never" if settings["version_5"] and not settings.get("add_prefix_space", True) else "always"
    return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)])


def _add_tokens(tokenizer: Tokenizer, path: Path, settings: Settings, rows: int) -> None:
    """Add the tokens that are never split: any that were added for fine-tuning, and the special ones.

    `rows` is the size of the model's embedding matrix.
    """
    special = named_tokens(settings)
    if CLASSES[settings["class"]] != WHOLE:
        special += [{"content": text} for text in special_tokens(tokenizer, settings).values()]
    texts = {token["content"] for token in special}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}

    def add(token: Settings) -> None:
        text = token["content"]
        flags: dict[str, Any] = {"special": text in texts, "normalized": text not in texts}
        flags["lstrip"] = text == ROBERTA_TOKENS["mask"]
        tokenizer.add_tokens([AddedToken(text, **flags | {key: token[key] for key in _FLAGS if key in token})])
        known.add(text)

    for index, token in sorted((int(index), token) for index, token in settings["added_tokens_decoder"].items()):
        if token["content"] not in known or "special" in token:  # its flags overrule those in tokenizer.json
            add(token)
        if tokenizer.token_to_id(token["content"]) != index:
            raise InputError(
                f'{path.parent}: the added token "{token["content"]}" has the id {index}, which does not follow on '
                f"from {path.name}; save the model's tokenizer into that folder again"
            )
    for token in special:
        # One that the vocabulary lacks gets the next id, which only a table with rows to spare can have learnt.
        has_row = tokenizer.token_to_id(token["content"]) is not None or tokenizer.get_vocab_size() < rows
        if token["content"] not in known and has_row:
            add(token)


def special_tokens(tokenizer: Tokenizer, settings: Settings) -> dict[str, str]:
    """Return the special tokens that the vocabulary has, by role."""
    tokens = {}
    for role in BERT_TOKENS:
        for text in (token_text(settings.get(f"{role}_token")), BERT_TOKENS[role], ROBERTA_TOKENS[role]):
            if text and tokenizer.token_to_id(text) is not None:
                tokens[role] = text
                break
    return tokens
