"""Read weight files of every kind with NumPy, and give their arrays PaddleNLP's names and layout."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from ml_dtypes import bfloat16
from safetensors import safe_open
from safetensors.numpy import load_file

from compression_core.errors import InputError
from compression_core.models.families import WORD_EMBEDDINGS, Family
from compression_core.models.pickles import ForbiddenPickleError, read_paddle, read_torch, torch_shapes

PADDLE_WEIGHTS = "model_state.pdparams"
WEIGHT_FILES = tuple(
    name + ending
    for name in ("model.safetensors", PADDLE_WEIGHTS, "pytorch_model.bin")
    for ending in ("", ".index.json")
)
"""In order of preference. An index lists the shards of a large model."""

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
PRETRAINING_HEADS = ("cls.", "lm_head.", "vocab_", "discriminator_predictions.", "fit_dense", "decoder.")
"""Fine-tuned checkpoints often still carry these."""

Shapes = dict[str, tuple[int, ...]]
_READERS: dict[str, Callable[[Path], dict[str, np.ndarray]]] = {".safetensors": load_file, ".pdparams": read_paddle}
_LONGEST_HEADER = 100_000_000  # as in the safetensors library


@dataclass(frozen=True)
class StoredWeights:
    """A checkpoint's arrays, still in their stored number type."""

    bare: dict[str, np.ndarray]  # embeddings, encoder and pooler, by their names in the backbone
    head: dict[str, np.ndarray]  # all others, by their names in the whole network
    prefix: str  # the start of the backbone's names in the whole network

    @classmethod
    def split(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> StoredWeights:
        """Return a whole network's arrays, of which those under `prefix` are the backbone's."""
        bare = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        return cls(bare, {name: array for name, array in arrays.items() if not name.startswith(prefix)}, prefix)

    def converted(self, family: Family, config: Mapping[str, Any], origin: str) -> StoredWeights:
        """Return the weights as our encoder takes them, for a family whose layers are not BERT's."""
        if family.convert is None or "stack" in config:  # which only our own checkpoints have
            return self
        bare, head = (
            {name: as_float32(array) if array.dtype.char in "efdH" else array for name, array in part.items()}
            for part in (self.bare, self.head)
        )
        try:
            family.convert(bare, head, config)
        except (ValueError, IndexError) as error:
            raise InputError(f"{origin}: its weights do not fit its config ({error}); use a pair that do") from None
        return StoredWeights(bare, head, self.prefix)


def read_weights(paths: Sequence[Path], family: Family, hidden_size: int) -> StoredWeights:
    """Return the weights in `paths`, with PaddleNLP's names, and linear layers as [inputs, outputs]."""
    arrays = {name: array for path in paths for name, array in read_arrays(path).items()}
    names = {name: family.renamed(name) for name in arrays}
    if any("encoder.layers." in ours and ours != theirs for theirs, ours in names.items()):
        arrays = {names[name]: array for name, array in arrays.items()}
        if _has_torch_layout(arrays, paths[0], hidden_size):
            arrays = {name: array if "embeddings." in name else array.T for name, array in arrays.items()}
    # ELECTRA's pretraining saves two models, of which the discriminator is the one to fine-tune.
    tables = sorted((name for name in arrays if name.endswith(WORD_EMBEDDINGS)), key=lambda name: "generator" in name)
    if not tables:
        raise InputError(f"{paths[0]} has no {WORD_EMBEDDINGS}; use the weights that belong to its config")
    kept = {name: array for name, array in arrays.items() if not name.endswith(BUFFERS)}
    return StoredWeights.split(kept, tables[0].removesuffix(WORD_EMBEDDINGS))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in one file, as stored. bfloat16 comes as uint16, which is how Paddle saves it."""
    with _reading(path):
        arrays = _READERS.get(path.suffix, read_torch)(path)
    return {name: array.view(np.uint16) if array.dtype == bfloat16 else array for name, array in arrays.items()}


def as_float32(array: np.ndarray) -> np.ndarray:
    """Return a stored array as contiguous float32."""
    return np.ascontiguousarray(array.view(bfloat16) if array.dtype == np.uint16 else array, np.float32)


def read_shapes(path: Path) -> Shapes:
    """Return the shapes of the arrays in one file."""
    if path.suffix == ".pdparams":  # which has no header
        return {name: array.shape for name, array in read_arrays(path).items()}
    with _reading(path), path.open("rb") as file:
        if path.suffix == ".safetensors":
            safe_open(path, framework="np")  # checks the header against the file's size
        return header_shapes(file, path.name)


def header_shapes(file: IO[bytes], name: str) -> Shapes:
    """Return the shapes of the arrays in a safetensors or PyTorch file, from as little of it as will do."""
    if name.endswith(".bin"):
        return torch_shapes(file)
    header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)))
    return {key: tuple(entry["shape"]) for key, entry in header.items() if key != "__metadata__"}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ForbiddenPickleError as error:
        raise InputError(
            f"{path} holds more than weights ({error}), and loading that could run code; if you trust it, "
            "save only its state dict, best as safetensors"
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} is damaged or incomplete ({type(error).__name__}: {error}); copy or download it again, "
            "with `git lfs pull` if it came from a git repository"
        ) from error


def _has_torch_layout(arrays: Mapping[str, np.ndarray], path: Path, hidden_size: int) -> bool:
    """PaddleNLP's XLM-RoBERTa has Hugging Face's names but Paddle's layout, even in safetensors."""
    first = next((array for name, array in arrays.items() if name.endswith(".0.linear1.weight")), None)
    if first is None or first.shape == first.shape[::-1]:
        return path.suffix != ".pdparams"
    return first.shape[-1] == hidden_size
