"""A tokenizer with fewer tokens, and the files that describe it."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from compression_core.models.tokenizer import special_tokens, write_tokenizer
from slimline.storage.output_folder import write_json
from slimline.vocabulary.pieces import Pieces, steps_of


def cut_tokenizer(pieces: Pieces, kept: Sequence[int]) -> Tokenizer:
    """Return the tokenizer whose token i is the old token `kept[i]`."""
    new_ids = {old: new for new, old in enumerate(kept)}
    tokens = [pieces.tokens.get(old, f"[unused row {old}]") for old in kept]
    # Added tokens take the ids after the model's own, so only those at the end can stay out of it.
    while tokens and kept[len(tokens) - 1] in pieces.added and tokens[-1] not in pieces.ids:
        tokens.pop()
    model = dict(pieces.model)
    if pieces.kind == "Unigram":
        scores = dict(model["vocab"])
        lowest = min(scores.values())
        model["vocab"] = [[token, scores.get(token, lowest)] for token in tokens]
        model["unk_id"] = None if pieces.unknown is None else new_ids[pieces.unknown]
    else:
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
    if pieces.kind == "BPE":
        model["merges"] = [merge[:2] for merge in pieces.merges() if all(part in model["vocab"] for part in merge)]
    content = pieces.content | {
        "model": model,
        "added_tokens": [pieces.added[old] | {"id": new_ids[old]} for old in kept if old in pieces.added],
        "post_processor": _post_processor(pieces, new_ids),
    }
    return Tokenizer.from_str(json.dumps(content))


def save_tokenizer(tokenizer: Tokenizer, folder: Path, settings: Mapping[str, Any]) -> None:
    """Write `tokenizer.json`, `vocab.txt` and `tokenizer_config.json`, which starts from `settings`."""
    write_tokenizer(folder, tokenizer)
    tokens = (tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size()))
    lines = (token.replace("\n", "\\n").replace("\r", "\\r") + "\n" for token in tokens)
    (folder / "vocab.txt").write_bytes("".join(lines).encode("utf-8"))

    stale = ("_file", "_path", "extra_special_tokens")
    config = {key: value for key, value in settings.items() if not key.endswith(stale)}
    # A special token that is named but gone would be added again on loading, with an id beyond the embedding matrix.
    roles = special_tokens(tokenizer, settings)
    config |= {f"{role}_token": roles.get(role) for role in ("cls", "sep", "pad", "unk", "mask")}
    added = tokenizer.get_added_tokens_decoder()
    config["additional_special_tokens"] = [
        token.content for token in added.values() if token.special and token.content not in roles.values()
    ]
    config["added_tokens_decoder"] = {str(index): added[index].__getstate__() for index in sorted(added)}
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        config["do_lower_case"] = normalizer.lowercase
        config["strip_accents"] = normalizer.strip_accents
        config["tokenize_chinese_chars"] = normalizer.handle_chinese_chars
    write_json(folder / "tokenizer_config.json", config)


def _post_processor(pieces: Pieces, new_ids: Mapping[int, int]) -> dict[str, Any] | None:
    """Return the post-processor with the new ids, or None if a token that it adds is gone."""
    if not pieces.markers <= new_ids.keys():
        return None
    processor = copy.deepcopy(pieces.content["post_processor"])
    for step in steps_of(processor):
        for role in {"cls", "sep"} & step.keys():
            step[role][1] = new_ids[step[role][1]]
        for entry in step.get("special_tokens", {}).values():
            entry["ids"] = [new_ids[old] for old in entry["ids"]]
    return processor
