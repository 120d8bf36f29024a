"""The settings that were saved beside a tokenizer, as `transformers` reads them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compression_core.errors import InputError
from compression_core.models.config import read_json
from compression_core.models.families import BERT, FAMILIES

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "sentence_bert_config.json")
WHOLE, WORD_PIECES, BYTE_PAIRS, SENTENCEPIECE = "tokenizer.json", "vocab.txt", "merges.txt", "sentencepiece.bpe.model"
DEBERTA_PIECES = "spm.model"

# Tokenizer classes, less the "Tokenizer" or "TokenizerFast" at their ends, with the file that each is built from
# where there is no tokenizer.json. Any other class has code of its own, such as a word splitter.
CLASSES = {
    **dict.fromkeys(("Bert", "DistilBert", "Electra", "ConvBert", "MobileBert", "SqueezeBert"), WORD_PIECES),
    **dict.fromkeys(("Ernie", "TinyBert", "PPMiniLM", "RobertaChinese"), WORD_PIECES),  # PaddleNLP's
    **dict.fromkeys(("Roberta", "RobertaBPE", "Bart", "Longformer"), BYTE_PAIRS),
    "XLMRoberta": SENTENCEPIECE,
    "DebertaV2": DEBERTA_PIECES,
    **dict.fromkeys(("PreTrained", "TokenizersBackend", "Albert", "Camembert", "Herbert", "MPNet"), WHOLE),
}
_WITHOUT_TOKEN_TYPES = ("DistilBert", "Roberta", "Bart", "Longformer", "XLMRoberta", "Camembert", "MPNet")
_IN_OUR_CONFIGS = ("model_max_length", "truncation_side", "model_input_names")
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTS = ("additional_special_tokens", "extra_special_tokens")

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class TokenizerConfig:
    """The settings that a `tokenizers.Tokenizer` with neither truncation nor padding does not hold."""

    pad_token: str | None = None
    model_max_length: int | None = None
    truncation_side: str = "right"
    token_types: bool = True  # whether `token_type_ids` is among `model_input_names`


def read_settings(folder: Path, config: Settings) -> dict[str, Any]:
    """Return the settings of the tokenizer in `folder`, for a model with that config, or refuse one by name.

    Three are added: "class", a key of `CLASSES`; "version_5", if transformers 5 saved it; and "sentence_bert".
    """
    saved, special, added, sentence_bert = (_optional(folder / name) for name in SETTINGS_FILES)
    settings = {key: config[key] for key in _IN_OUR_CONFIGS if key in config and "format_version" in config} | saved
    if "added_tokens_decoder" not in saved:  # which took the place of the other two files
        settings |= special | {key: _listed(saved.get(key)) + _listed(special.get(key)) for key in _LISTS}
        settings["added_tokens_decoder"] = {index: {"content": text} for text, index in added.items()}
    named = saved.get("tokenizer_class") or saved.get("init_class") or config.get("tokenizer_class")
    name = str(named or FAMILIES.get(config.get("model_type", ""), BERT).tokenizer_class)
    short = name.removesuffix("Fast").removesuffix("Tokenizer")
    if short not in CLASSES:
        raise InputError(
            f"{folder}: tokenizer_class is {name}, which splits text with code of its own that best/ could not run; "
            "use a model with a BERT, RoBERTa, XLM-RoBERTa or DeBERTa-v2 tokenizer, or a PreTrainedTokenizerFast"
        )
    files = [file for file in (WHOLE, BYTE_PAIRS, WORD_PIECES) if (folder / file).is_file()]
    if short == "Roberta" and files == [WORD_PIECES]:
        short = "RobertaChinese"  # PaddleNLP's class of that name goes by the files
    if CLASSES[short] == WHOLE and WHOLE not in files:
        raise InputError(
            f"{folder}: tokenizer_class is {name}, which is read only from {WHOLE}; load it with transformers' "
            "AutoTokenizer, and save it into that folder"
        )
    release = str(config.get("transformers_version", "0")).partition(".")[0]
    version_5 = "backend" in saved or short == "TokenizersBackend" or (release.isdecimal() and int(release) >= 5)
    settings |= {"class": short, "version_5": version_5, "sentence_bert": sentence_bert}
    _refuse_unsupported(folder, settings)
    return settings


def tokenizer_config(
    folder: Path, settings: Settings, truncation: Settings | None, padding: Settings | None
) -> TokenizerConfig:
    """Return what the settings say, or else the `truncation` and `padding` in tokenizer.json.

    The length in `truncation` is only that of the tokenizer's last call, and no library cuts text by it.
    """
    lengths = {"max_seq_length": settings["sentence_bert"].get("max_seq_length")}
    lengths |= {key: settings.get(key) for key in ("model_max_length", "max_len")}
    key, length = next(((key, length) for key, length in lengths.items() if length is not None), ("", None))
    if length is not None and not (isinstance(length, int | float) and length >= 1):
        raise InputError(f"{folder}: {key} is {json.dumps(length)}; make it a number of tokens, or remove it")
    side = settings.get("truncation_side") or (truncation or {}).get("direction", "right")
    if side not in ("left", "right"):
        raise InputError(f'{folder}: truncation_side is {json.dumps(side)}; make it "left" or "right"')
    if (names := settings.get("model_input_names")) is not None:
        token_types = "token_type_ids" in names
    elif settings["version_5"]:  # in which only BERT's own class still gives them
        token_types = CLASSES[settings["class"]] == WORD_PIECES and settings["class"] not in _WITHOUT_TOKEN_TYPES
    else:
        token_types = settings["class"] not in _WITHOUT_TOKEN_TYPES
    pad_token = token_text(settings.get("pad_token")) or (padding or {}).get("pad_token")
    # With no limit, transformers writes 1e30.
    return TokenizerConfig(pad_token, int(length) if length and length < 2**31 else None, side, token_types)


def named_tokens(settings: Settings) -> list[dict[str, Any]]:
    """Return the special tokens that the settings name, in the order in which transformers adds them."""
    tokens = [settings.get(key) for key in _ROLES]
    tokens += [value for key, value in settings.items() if key.endswith("_token") and key not in _ROLES]
    tokens += [token for key in _LISTS for token in _listed(settings.get(key))]
    return [{"content": t} if isinstance(t, str) else t for t in tokens if t and isinstance(t, str | dict)]


def token_text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, Mapping) else token


def _refuse_unsupported(folder: Path, settings: Settings) -> None:
    remote = settings.get("auto_map") or ()
    unsupported = {
        "auto_map": "AutoTokenizer" in remote if isinstance(remote, dict) else remote,
        "split_special_tokens": settings.get("split_special_tokens"),
        "fast_tokenizer_files": settings.get("fast_tokenizer_files"),
    }
    if not (folder / WHOLE).is_file():  # so a slow tokenizer saved it, and only those follow these
        whole = {token["content"] for token in (*named_tokens(settings), *settings["added_tokens_decoder"].values())}
        unsupported |= {
            "do_basic_tokenize": not settings.get("do_basic_tokenize", True),
            "never_split": set(settings.get("never_split") or ()) - whole,
            "sp_model_kwargs": any((settings.get("sp_model_kwargs") or {}).values()),
        }
    if key := next((key for key, found in unsupported.items() if found), None):
        raise InputError(
            f"{folder / SETTINGS_FILES[0]}: {key} = {json.dumps(settings[key], ensure_ascii=False)} is not supported, "
            f"since the {WHOLE} in best/ cannot hold it; remove it if the model reads text as well without it"
        )


def _listed(tokens: Any) -> list[Any]:
    return list(tokens.values() if isinstance(tokens, dict) else tokens or ())


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
