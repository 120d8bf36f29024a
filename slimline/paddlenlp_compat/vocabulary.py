"""`cut_embeddings`: cutting PaddleNLP's model and tokenizer to the tokens that the caller chose."""

from __future__ import annotations

import json
import operator
import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compression_core.errors import InputError
from compression_core.models.config import normalise, read_json
from compression_core.models.families import require_family
from compression_core.models.source import Source, describe
from compression_core.models.tokenizer import read_tokenizer
from compression_core.terminal import warn
from slimline.storage.output_folder import make_folder
from slimline.vocabulary.cut import FILES, Cut, check_folder
from slimline.vocabulary.pieces import Pieces


def cut_embeddings(
    model: Any,
    tokenizer: Any,
    config: Any,
    word_emb_index: Iterable[int],
    max_seq_length: int,
    max_vocab_size: int,
    output_dir: str | os.PathLike[str],
) -> None:
    """Write a model whose token i is the old token `word_emb_index[i]`, with `max_seq_length` positions.

    `model`, `tokenizer` and `config` are PaddleNLP's, and are left as they were.
    """
    needs = {"model": (model, "state_dict"), "tokenizer": (tokenizer, "save_pretrained"), "config": (config, "to_dict")}
    for role, (given, method) in needs.items():
        if not hasattr(given, method):
            raise InputError(f"{role} is a {type(given).__name__}, which has no {method}(); pass PaddleNLP's {role}")
    name, folder = type(model).__name__, Path(output_dir)
    raw = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [name]}
    raw.setdefault("paddlenlp_version", "unknown")
    family = require_family(str(raw.get("model_type", "")), name)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        source = describe(name, family, normalise(raw, family, name), *read_tokenizer(Path(scratch)))
        settings = read_json(Path(scratch) / "tokenizer_config.json")
    if not 0 < max_seq_length <= source.max_length:
        raise InputError(f"max_seq_length is {max_seq_length}; for this {name}, give 1 to {source.max_length}")
    pieces = Pieces(source.tokenizer)
    kept = _checked_index(word_emb_index, source, max_vocab_size)
    _check_tokens(pieces, set(kept), source.pad_token_id)
    check_folder(folder)
    weights = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    make_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staged:
        Cut(source, pieces, kept, max_seq_length).write(Path(staged), weights, raw, settings)
        # The config goes first and comes back last, so that a mixture of old and new files never opens as a model.
        (folder / "config.json").unlink(missing_ok=True)
        for file in FILES:
            Path(staged, file).replace(folder / file)


def _checked_index(index: Iterable[int], source: Source, most: int) -> list[int]:
    try:
        kept = [operator.index(entry) for entry in index]
    except TypeError:
        raise InputError("word_emb_index must list the old ids of the tokens to keep, as whole numbers") from None
    rows = source.config["vocab_size"]
    if outside := [entry for entry in kept if not 0 <= entry < rows]:
        raise InputError(f"word_emb_index has {outside[0]}, but the model's ids run from 0 to {rows - 1}; remove it")
    if repeated := [entry for entry, count in Counter(kept).items() if count > 1]:
        raise InputError(f"word_emb_index repeats {repeated[0]}; list each id once")
    if len(kept) > most:
        raise InputError(f"word_emb_index has {len(kept):,} ids, more than max_vocab_size, {most:,}; shorten it")
    return kept


def _check_tokens(pieces: Pieces, kept: set[int], padding: int) -> None:
    def listed(ids: set[int]) -> str:
        shown = ", ".join(f"{pieces.tokens.get(index, 'padding')} (id {index})" for index in sorted(ids)[:4])
        return shown + (f" and {len(ids) - 4:,} more" if len(ids) > 4 else "")

    if missing := {index for index in (padding, pieces.unknown) if index is not None} - kept:
        raise InputError(f"word_emb_index lacks {listed(missing)}, which the tokenizer cannot do without; add them")
    if missing := pieces.byte_tokens - kept:
        raise InputError(
            f"word_emb_index lacks the byte tokens {listed(missing)}, so characters would vanish from texts; "
            "add them, or let `slimline cut-embeddings` choose the tokens"
        )
    if missing := pieces.markers - kept:
        warn(f"word_emb_index lacks {listed(missing)}, so the cut model cannot be given whole texts")
    if pieces.kind == "BPE" and (missing := {part for index in kept for part in pieces.with_parts(index)} - kept):
        warn(f"word_emb_index lacks {listed(missing)}; kept tokens that are merged from those will be split up")
