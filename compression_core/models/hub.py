"""Download a model from Hugging Face's hub or PaddleNLP's. The weights come only when they are asked for."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

import requests
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from compression_core.errors import InputError
from compression_core.models.config import ADAPTER_CONFIG, CONFIG_FILES, CROSS_ENCODER_FILE
from compression_core.models.families import FAMILIES
from compression_core.models.location import Location
from compression_core.models.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from compression_core.models.weights import ADAPTER_FILES, PADDLE_WEIGHTS, WEIGHT_FILES, Shapes, header_shapes
from compression_core.terminal import say

TIMEOUT_S = 8
"""How long a hub may stay silent before it counts as unreachable."""

RETRY_WAITS_S = (1, 2, 4)
"""After each 429 from a hub."""

_CONFIGS = (*CONFIG_FILES, ADAPTER_CONFIG)
_SMALL_FILES = (*_CONFIGS, *TOKENIZER_FILES, CROSS_ENCODER_FILE)
_RATE_LIMIT = "limits the rate of requests (HTTP 429); try again in a few minutes"

T = TypeVar("T")


def find_on_hubs(name: str, revision: str | None, subfolder: PurePosixPath) -> Location:
    """Return the model `name` from the Hugging Face hub, or else from among PaddleNLP's."""
    try:
        return _on_hugging_face(name, revision or "main", subfolder)
    except InputError:
        # PaddleNLP's models have neither revisions nor subfolders.
        if "/" not in name and not (revision or subfolder.parts) and (location := _in_paddlenlp(name)):
            return location
        raise


@dataclass(frozen=True, kw_only=True)
class _Snapshot(Location):
    """One commit of a model on the Hugging Face hub, in the hub's cache."""

    name: str
    commit: str
    subfolder: PurePosixPath
    offline: str | None  # why nothing can be downloaded, if so

    def download(self, file: str) -> None:
        if self.offline:
            what = f"{file} of {self.name} is" if file.endswith(("config.json", "modules.json")) else None
            raise InputError(f"{what or f'the weights of {self.name} are'} not in the cache, and {self.offline}")
        say(f"Downloading {file} of {self.name}")
        try:
            self.request(file)
        except (OSError, ValueError) as error:
            raise InputError(f"{file} of {self.name} could not be downloaded: {_reason(error, self.commit)}") from error

    def request(self, file: str) -> None:
        """Download a file in silence, and let the hub's errors through."""
        _retried(hf_hub_download, self.name, str(self.subfolder / file), revision=self.commit, etag_timeout=TIMEOUT_S)

    def remote_shapes(self, file: str) -> Shapes | None:
        if self.offline or file.endswith(".pdparams"):  # which has no header
            return None
        address = hf_hub_url(self.name, str(self.subfolder / file), revision=self.commit)
        try:
            size = _retried(get_hf_file_metadata, address, timeout=TIMEOUT_S).size
            return header_shapes(_RemoteFile(None, address, size=size, block_size=2**18), file)
        except Exception:  # the hub's failure or the file's, which the whole download then names
            return None


class _RemoteFile(AbstractBufferedFile):
    """A file on the Hugging Face hub, read by range requests."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        with _retried(_get, self.path, build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}) as response:
            if response.status_code != 206:
                raise OSError("the server ignores ranges")
            return response.content


def _snapshot(
    name: str, commit: str, subfolder: PurePosixPath, files: Iterable[str], offline: str | None = None
) -> _Snapshot:
    listed = [str(path.relative_to(subfolder)) for path in map(PurePosixPath, files) if path.is_relative_to(subfolder)]
    folder, revision = _cache(name) / "snapshots" / commit / subfolder, str(commit / subfolder)
    return _Snapshot(folder, revision, listed, name=name, commit=commit, subfolder=subfolder, offline=offline)


def _cache(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / "--".join(("models", *name.split("/")))


def _on_hugging_face(name: str, revision: str, subfolder: PurePosixPath) -> Location:
    """Download a model's config and tokenizer. If the hub fails, return what the cache has."""
    try:
        named = None if revision == "main" else revision
        info = _retried(HfApi().model_info, name, revision=named, timeout=TIMEOUT_S)
        commit, files = str(info.sha), [file.rfilename for file in info.siblings or ()]
        snapshot = _snapshot(name, commit, subfolder, files)
        if has_config := any(file in snapshot.listed for file in _CONFIGS):
            _note(_cache(name) / "slimline" / f"{commit}.json", json.dumps(files))  # tells a partial download offline
            for file in (file for file in _SMALL_FILES if file in snapshot.listed):
                snapshot.request(file)
    except (OSError, ValueError) as error:
        return _cached(name, revision, subfolder, _reason(error, revision))
    if not has_config:
        others = sorted({str(path.parent) for path in map(PurePosixPath, files) if path.name in _CONFIGS})
        remedy = f"give --model_subfolder one of {', '.join(others)}" if others else "use a model that has one"
        raise InputError(f"{name} has no {subfolder / CONFIG_FILES[0]}; {remedy}")
    if revision != commit:
        _note(_cache(name) / "refs" / revision, commit)
    return snapshot


def _cached(name: str, revision: str, subfolder: PurePosixPath, reason: str) -> Location:
    """Return the model in the hub's cache, if its config and its tokenizer are whole."""
    reference = _cache(name) / "refs" / revision
    commit = reference.read_text("utf-8").strip() if reference.is_file() else revision
    if (listing := _cache(name) / "slimline" / f"{commit}.json").is_file():
        snapshot = _snapshot(name, commit, subfolder, json.loads(listing.read_text("utf-8")), reason)
        needed = [file for file in _SMALL_FILES if file in snapshot.listed]
    else:  # another program downloaded it, and may have noted which files the hub does not have
        weights = [str(subfolder / file) for file in (*WEIGHT_FILES, *ADAPTER_FILES)]
        snapshot = _snapshot(name, commit, subfolder, weights, reason)
        absent = (_cache(name) / ".no_exist" / commit / subfolder / "tokenizer_config.json").exists()
        needed = ["tokenizer_config.json"] if snapshot.has_any(VOCABULARY_FILES) and not absent else []
    if not snapshot.has_any(_CONFIGS):
        raise InputError(f'"{name}" is not a folder, and {reason}')
    if missing := [file for file in needed if not (snapshot.folder / file).is_file()]:
        raise InputError(f"{missing[0]} of {name} is not in the cache, and {reason}")
    return snapshot


def _reason(error: Exception, revision: str) -> str:
    """Return why the Hugging Face hub did not give a file, and the remedy."""
    if _status(error) == 429:
        return f"the Hugging Face hub {_RATE_LIMIT}, or set HF_TOKEN for a higher limit"
    if isinstance(error, errors.GatedRepoError):
        return "it is a gated model on the Hugging Face hub; ask for access on its page there, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f'the Hugging Face hub has no revision "{revision}" of it; check --model_revision'
    if _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "the Hugging Face hub does not offer it to you; check the spelling, and set HF_TOKEN if it is private"
    if isinstance(error, OSError) and error.errno and error.strerror:
        return f"the cache cannot take it ({error.strerror}); free some disk space, or set HF_HOME to another folder"
    return (
        f"the Hugging Face hub cannot be reached ({type(error).__name__}); "
        "check the connection, set HF_ENDPOINT to a mirror, or pass a folder"
    )


class _PaddleNLPModel(Location):
    """One of PaddleNLP's built-in models. Its revision is the address of its weights."""

    def download(self, file: str) -> None:
        _download(str(self.revision), self.folder / file)


def _in_paddlenlp(name: str) -> Location | None:
    """Return the place of one of PaddleNLP's built-in models, whose configs and addresses are in its code."""
    from paddlenlp import __version__, transformers

    for classes in (start for family in FAMILIES.values() for start in (family.classes, *family.aliases)):
        model = getattr(transformers, f"{classes}Model", None)
        if model and name in model.pretrained_resource_files_map.get("model_state", {}):
            break
    else:
        return None
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slimline" / "paddlenlp" / name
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
    return _PaddleNLPModel(folder, model.pretrained_resource_files_map["model_state"][name], [PADDLE_WEIGHTS])


def _download(address: str, path: Path) -> None:
    if path.is_file():
        return
    try:
        with _retried(_get, address) as response, _writing(path) as file:
            say(f"Downloading {path.name} of {path.parent.name}")
            file.writelines(response.iter_content(2**20))
    except OSError as error:
        limited = _status(error) == 429
        reason = f"its hub {_RATE_LIMIT}" if limited else f"{error}; check the connection, or pass a folder"
        raise InputError(
            f"PaddleNLP's model {path.parent.name} could not be downloaded from {address}: {reason}"
        ) from error


def _get(address: str, headers: dict[str, str] | None = None) -> requests.Response:
    """Return a successful response, whose body is still to be read."""
    response = requests.get(address, headers=headers, stream=True, timeout=TIMEOUT_S)
    response.raise_for_status()
    return response


def _retried(request: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    for wait in RETRY_WAITS_S:
        try:
            return request(*arguments, **keywords)
        except OSError as error:
            if _status(error) != 429:
                raise
        time.sleep(wait)
    return request(*arguments, **keywords)


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _note(path: Path, text: str) -> None:
    """Write a small file in the cache. A read-only cache stays as it is."""
    with suppress(OSError), _writing(path) as file:
        file.write(text.encode())


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
