"""Turn a model's name into a folder. The weights are downloaded only when they are asked for."""

from __future__ import annotations

import json
import os
import re
import shutil
import urllib.request
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path

from compression_core.errors import InputError
from compression_core.models.config import CONFIG_FILES
from compression_core.models.families import FAMILIES
from compression_core.models.tokenizer import TOKENIZER_FILES
from compression_core.models.weights import PADDLE_WEIGHTS, WEIGHT_FILES, weight_files
from compression_core.terminal import say

TIMEOUT_S = 8
"""How long a hub may stay silent before it counts as unreachable."""

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A folder with a model's config and tokenizer."""

    folder: Path
    revision: str | None = None  # names a hub's weights, whether or not they are here yet
    download_weights: Callable[[], None] | None = None


def locate(name: str) -> Location:
    """Find `name` on this machine, on the Hugging Face hub or among PaddleNLP's models, in that order."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Location(path.absolute())
    if path.is_file():
        raise InputError(f"{name} is a file; pass the model's folder, {path.parent}")
    if not HUB_NAME.fullmatch(name):
        raise InputError(f'the model folder "{name}" does not exist; check the path')
    try:
        return _on_hugging_face(name)
    except InputError:
        if "/" not in name and (location := _in_paddlenlp(name)):
            return location
        raise


def _on_hugging_face(name: str) -> Location:
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download

    try:
        listed = [file.rfilename for file in HfApi().model_info(name, timeout=TIMEOUT_S).siblings or ()]
        configs = [file for file in CONFIG_FILES if file in listed] or CONFIG_FILES
        folder = Path(hf_hub_download(name, configs[0], etag_timeout=TIMEOUT_S)).parent
        # A snapshot's folder is named for its commit, so every file comes from the config's.
        for file in set(TOKENIZER_FILES) & set(listed):
            hf_hub_download(name, file, revision=folder.name, etag_timeout=TIMEOUT_S)
    except (OSError, ValueError) as error:
        try:
            folder, listed = Path(snapshot_download(name, local_files_only=True)), []
        except (OSError, ValueError):
            raise InputError(_hub_failure(name, error)) from error
    return Location(folder, folder.name, partial(_download_from_hugging_face, name, folder, listed))


def _hub_failure(name: str, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, ValueError):
        return (
            f'"{name}" is neither a folder nor a model that the Hugging Face hub offers you; check the '
            "spelling, and set HF_TOKEN if the model is private"
        )
    return (
        f'"{name}" is not a folder, and the Hugging Face hub cannot be reached ({type(error).__name__}); '
        "check the connection, set HF_ENDPOINT to a mirror, or pass a folder"
    )


def _download_from_hugging_face(name: str, folder: Path, listed: Collection[str]) -> None:
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> None:
        if (folder / file).is_file():
            return
        say(f"Downloading {file} of {name}")
        try:
            hf_hub_download(name, file, revision=folder.name, etag_timeout=TIMEOUT_S)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{file} of {name} could not be downloaded ({error}); check the connection and the free "
                "disk space, or pass a folder"
            ) from error

    if not any((folder / file).is_file() for file in WEIGHT_FILES):
        best = next((file for file in WEIGHT_FILES if file in listed), None)
        if not listed:
            raise InputError(
                f"the weights of {name} are not in the cache, and the Hugging Face hub cannot be reached; "
                "check the connection, or pass a folder"
            )
        if best is None:
            raise InputError(f"{name} has none of {', '.join(WEIGHT_FILES)}; use a model that has one")
        fetch(best)
    for shard in weight_files(folder):
        fetch(shard.name)


def _in_paddlenlp(name: str) -> Location | None:
    """Return the place of one of PaddleNLP's built-in models, whose configs and addresses are in its code."""
    from paddlenlp import __version__, transformers

    for classes in (start for family in FAMILIES for start in (family.classes, *family.aliases)):
        model = getattr(transformers, f"{classes}Model")
        if name in model.pretrained_resource_files_map.get("model_state", {}):
            break
    else:
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "slimline" / "paddlenlp" / name
    folder.mkdir(parents=True, exist_ok=True)
    # PaddleNLP has two RoBERTa tokenizers, for Chinese and for English.
    for kind in ("Tokenizer", "ChineseTokenizer", "BPETokenizer"):
        tokenizer = getattr(transformers, classes + kind, None)
        if tokenizer is None or name not in getattr(tokenizer, "pretrained_init_configuration", {}):
            continue
        for key, addresses in getattr(tokenizer, "pretrained_resource_files_map", {}).items():
            if name in addresses:
                _download(addresses[name], folder / tokenizer.resource_files_names[key])
        settings = tokenizer.pretrained_init_configuration[name]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    config = model.config_class(**model.pretrained_init_configuration[name]).to_dict()
    config.update(model_type=classes, paddlenlp_version=__version__)
    (folder / "config.json").write_text(json.dumps(config, default=str), encoding="utf-8")
    address = model.pretrained_resource_files_map["model_state"][name]
    return Location(folder, address, partial(_download, address, folder / PADDLE_WEIGHTS))


def _download(address: str, path: Path) -> None:
    if path.is_file():
        return
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with urllib.request.urlopen(address, timeout=TIMEOUT_S) as response, unfinished.open("wb") as file:
            say(f"Downloading {path.name} of {path.parent.name}")
            shutil.copyfileobj(response, file)
            if file.tell() < int(response.headers.get("Content-Length", 0)):
                raise OSError("the connection closed early")
        unfinished.replace(path)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"PaddleNLP's model {path.parent.name} could not be downloaded from {address} ({error}); "
            "check the connection, or pass a folder"
        ) from error
    finally:
        unfinished.unlink(missing_ok=True)
