"""Turn a model's name into a folder. The weights are downloaded only when they are asked for."""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import time
import urllib.request
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from compression_core.errors import InputError
from compression_core.models.adapter import ADAPTER_CONFIG, ADAPTER_FILES
from compression_core.models.config import CONFIG_FILES
from compression_core.models.families import FAMILIES
from compression_core.models.location import Location
from compression_core.models.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from compression_core.models.weights import PADDLE_WEIGHTS, WEIGHT_FILES, Shapes, header_shapes
from compression_core.terminal import say

TIMEOUT_S = 8
"""How long a hub may stay silent before it counts as unreachable."""

RETRY_WAITS_S = (1, 2, 4)
"""After each 429 from a hub."""

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CONFIGS = (*CONFIG_FILES, ADAPTER_CONFIG)
_SMALL_FILES = (*_CONFIGS, *TOKENIZER_FILES)
_RATE_LIMIT = "limits the rate of requests (HTTP 429); try again in a few minutes"

T = TypeVar("T")


def locate(name: str, revision: str | None = None, subfolder: str | None = None) -> Location:
    """Find `name` on this machine, on the Hugging Face hub or among PaddleNLP's models, in that order."""
    path, inner = Path(name).expanduser(), PurePosixPath(subfolder or "")
    if inner.is_absolute() or ".." in inner.parts:
        raise InputError(f"--model_subfolder is {subfolder}; name a folder inside the model's, such as checkpoint-500")
    if name and path.is_dir():
        if revision:
            raise InputError(f"--model_revision is for a model on the hub, and {name} is a folder; leave it out")
        if not (path / inner).is_dir():
            raise InputError(f"{name} has no folder {inner}; check --model_subfolder")
        return Location((path / inner).absolute())
    if path.is_file():
        raise InputError(f"{name} is a file; pass the model's folder, {path.parent}")
    if not HUB_NAME.fullmatch(name):
        raise InputError(f'the model folder "{name}" does not exist; check the path')
    try:
        return _on_hugging_face(_Repository(name, revision or "main", inner))
    except InputError:
        # PaddleNLP's models have neither revisions nor subfolders.
        if "/" not in name and not (revision or subfolder) and (location := _in_paddlenlp(name)):
            return location
        raise


@dataclass(frozen=True)
class _Repository:
    """A model on the Hugging Face hub, and its place in the hub's cache."""

    name: str
    revision: str
    subfolder: PurePosixPath

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / "--".join(("models", *self.name.split("/")))

    def listing(self, commit: str) -> Path:
        """Return where we keep the names of a commit's files, by which a partial download is told offline."""
        return self.cache / "slimline" / f"{commit}.json"

    def location(self, commit: str, files: Collection[str], failure: Exception | None = None) -> Location:
        """Return the folder for a commit with these files. With a `failure`, nothing can be downloaded."""
        folder = self.cache / "snapshots" / commit / self.subfolder
        listed = [path.name for path in map(PurePosixPath, files) if path.parent == self.subfolder]
        remote_shapes = None if failure else partial(self._remote_shapes, commit)
        return Location(
            folder, str(commit / self.subfolder), listed, partial(self._weights, commit, failure), remote_shapes
        )

    def download(self, commit: str, file: str) -> None:
        from huggingface_hub import hf_hub_download

        _retried(
            partial(hf_hub_download, self.name, str(self.subfolder / file), revision=commit, etag_timeout=TIMEOUT_S)
        )

    def _weights(self, commit: str, failure: Exception | None, file: str) -> None:
        if failure:
            raise InputError(f"the weights of {self.name} are not in the cache, and {_reason(failure, self)}")
        say(f"Downloading {file} of {self.name}")
        try:
            self.download(commit, file)
        except (OSError, ValueError) as error:
            raise InputError(f"{file} of {self.name} could not be downloaded: {_reason(error, self)}") from error

    def _remote_shapes(self, commit: str, file: str) -> Shapes | None:
        from huggingface_hub import hf_hub_url

        if file.endswith(".pdparams"):  # which has no header
            return None
        remote = _RemoteFile(hf_hub_url(self.name, str(self.subfolder / file), revision=commit))
        try:
            return header_shapes(io.BufferedReader(remote, 2**18), file)
        except Exception:  # the hub's failure or the file's, which the whole download then names
            return None


def _on_hugging_face(repository: _Repository) -> Location:
    from huggingface_hub import HfApi

    name, revision = repository.name, repository.revision
    try:
        named = None if revision == "main" else revision
        info = _retried(partial(HfApi().model_info, name, revision=named, timeout=TIMEOUT_S))
        commit, files = str(info.sha), [file.rfilename for file in info.siblings or ()]
        location = repository.location(commit, files)
        if has_config := any(file in location.listed for file in _CONFIGS):
            _note(repository.listing(commit), json.dumps(files))
            for file in (file for file in _SMALL_FILES if file in location.listed):
                repository.download(commit, file)
    except (OSError, ValueError) as error:
        return _cached(repository, error)
    if not has_config:
        others = sorted({str(path.parent) for path in map(PurePosixPath, files) if path.name in _CONFIGS})
        remedy = f"give --model_subfolder one of {', '.join(others)}" if others else "use a model that has one"
        raise InputError(f"{name} has no {repository.subfolder / CONFIG_FILES[0]}; {remedy}")
    if revision != commit:
        _note(repository.cache / "refs" / revision, commit)
    return location


def _cached(repository: _Repository, failure: Exception) -> Location:
    """Return the model in the hub's cache, if its config and its tokenizer are whole."""
    reference = repository.cache / "refs" / repository.revision
    commit = reference.read_text("utf-8").strip() if reference.is_file() else repository.revision
    if (listing := repository.listing(commit)).is_file():
        location = repository.location(commit, json.loads(listing.read_text("utf-8")), failure)
        needed = [file for file in _SMALL_FILES if file in location.listed]
    else:  # another program downloaded it, and may have noted which files the hub does not have
        weights = [str(repository.subfolder / file) for file in (*WEIGHT_FILES, *ADAPTER_FILES)]
        location, settings = repository.location(commit, weights, failure), "tokenizer_config.json"
        absent = (repository.cache / ".no_exist" / commit / repository.subfolder / settings).exists()
        has_vocabulary = any((location.folder / file).is_file() for file in VOCABULARY_FILES)
        needed = [settings] if has_vocabulary and not absent else []
    if not any((location.folder / file).is_file() for file in _CONFIGS):
        raise InputError(f'"{repository.name}" is not a folder, and {_reason(failure, repository)}') from failure
    if missing := [file for file in needed if not (location.folder / file).is_file()]:
        raise InputError(
            f"{missing[0]} of {repository.name} is not in the cache, and {_reason(failure, repository)}"
        ) from failure
    return location


def _note(path: Path, text: str) -> None:
    """Write a small file in the cache, whole or not at all. A read-only cache stays as it is."""
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(text, "utf-8")
        unfinished.replace(path)


def _reason(error: Exception, repository: _Repository) -> str:
    """Return why the Hugging Face hub did not give a file, and the remedy."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

    if _status(error) == 429:
        return f"the Hugging Face hub {_RATE_LIMIT}, or set HF_TOKEN for a higher limit"
    if isinstance(error, GatedRepoError):
        return "it is a gated model on the Hugging Face hub; ask for access on its page there, and set HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return f'the Hugging Face hub has no revision "{repository.revision}" of it; check --model_revision'
    if _status(error) in (401, 403, 404) or isinstance(error, HFValidationError):
        return "the Hugging Face hub does not offer it to you; check the spelling, and set HF_TOKEN if it is private"
    if isinstance(error, OSError) and error.errno and error.strerror:
        return f"the cache cannot take it ({error.strerror}); free some disk space, or set HF_HOME to another folder"
    return (
        f"the Hugging Face hub cannot be reached ({type(error).__name__}); "
        "check the connection, set HF_ENDPOINT to a mirror, or pass a folder"
    )


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error of `requests` or of `urllib`."""
    if error is None:
        return None
    own = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    return own or _status(error.__cause__)


def _retried(request: Callable[[], T]) -> T:
    for wait in RETRY_WAITS_S:
        try:
            return request()
        except OSError as error:
            if _status(error) != 429:
                raise
        time.sleep(wait)
    return request()


class _RemoteFile(io.RawIOBase):
    """A file on the Hugging Face hub, read by range requests."""

    def __init__(self, address: str) -> None:
        self.address, self.position, self.size = address, 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]  # the first read shows the size
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = b"" if 0 < self.size <= self.position else _retried(partial(self._read, len(buffer)))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session

        headers = build_hf_headers() | {"Range": f"bytes={self.position}-{self.position + count - 1}"}
        with get_session().get(self.address, headers=headers, stream=True, timeout=TIMEOUT_S) as response:
            response.raise_for_status()
            self.size = int(response.headers["Content-Range"].rpartition("/")[2])  # absent if it ignores ranges
            return response.content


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
        settings = {"model_max_length": tokenizer.max_model_input_sizes.get(name)}
        settings |= tokenizer.pretrained_init_configuration[name]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    config = model.config_class(**model.pretrained_init_configuration[name]).to_dict()
    config.update(model_type=classes, paddlenlp_version=__version__)
    (folder / "config.json").write_text(json.dumps(config, default=str), encoding="utf-8")
    address = model.pretrained_resource_files_map["model_state"][name]
    return Location(folder, address, [PADDLE_WEIGHTS], lambda file: _download(address, folder / file))


def _download(address: str, path: Path) -> None:
    if path.is_file():
        return
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        response = _retried(partial(urllib.request.urlopen, address, timeout=TIMEOUT_S))
        with response, unfinished.open("wb") as file:
            say(f"Downloading {path.name} of {path.parent.name}")
            shutil.copyfileobj(response, file)
            if file.tell() < int(response.headers.get("Content-Length", 0)):
                raise OSError("the connection closed early")
        unfinished.replace(path)
    except (OSError, HTTPException) as error:
        reason = (
            f"its hub {_RATE_LIMIT}" if _status(error) == 429 else f"{error}; check the connection, or pass a folder"
        )
        raise InputError(
            f"PaddleNLP's model {path.parent.name} could not be downloaded from {address}: {reason}"
        ) from error
    finally:
        unfinished.unlink(missing_ok=True)
