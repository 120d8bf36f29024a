"""Read weight files of every kind with NumPy, and give their arrays PaddleNLP's names and layout."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import safe_open

from compression_core.errors import InputError
from compression_core.models.config import read_json
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.families import WORD_EMBEDDINGS, Family
from compression_core.models.pickles import ForbiddenPickleError, read_paddle, read_torch, torch_shapes

PADDLE_WEIGHTS = "model_state.pdparams"
WEIGHT_FILES = tuple(
    name + ending
    for name in ("model.safetensors", PADDLE_WEIGHTS, "pytorch_model.bin")
    for ending in ("", ".index.json")
)
"""In order of preference. An index lists the shards of a large model."""

SAFETENSORS_TYPES = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"},
    **{"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?"},
}
OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
PRETRAINING_HEADS = ("cls.", "lm_head.", "vocab_", "discriminator_predictions.", "fit_dense")
"""Fine-tuned checkpoints often still carry these."""

Shapes = dict[str, tuple[int, ...]]
_LONGEST_HEADER = 100_000_000  # as in the safetensors library


@dataclass(frozen=True)
class StoredWeights:
    """A checkpoint's arrays, still in their stored number type, and where possible still on disk."""

    bare: dict[str, np.ndarray]  # embeddings, stack and pooler, by their names in the bare model
    head: dict[str, np.ndarray]  # all others, by their names in the whole network
    prefix: str  # the start of the bare model's names in the whole network


def weight_files(folder: Path, names: Sequence[str] = WEIGHT_FILES) -> list[Path]:
    """Return the file or the shards that hold the weights in `folder`, under the first of `names` that it has."""
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        wanted = " or ".join(name for name in names if not name.endswith(".json"))
        raise InputError(f"{folder} has no weights ({wanted}); pass the folder that the trained model was saved to")
    if path.suffix != ".json":
        return [path]
    shards = sorted(set(read_json(path).get("weight_map", {}).values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise InputError(f"{path} does not list shards in its own folder; copy or download the model again")
    return [folder / shard for shard in shards]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in one file, as stored. bfloat16 comes as uint16, for `as_float32`."""
    readers = {".safetensors": _read_safetensors, ".pdparams": read_paddle}
    with _reading(path):
        return readers.get(path.suffix, read_torch)(path)


def read_shapes(path: Path) -> Shapes:
    """Return the shapes of the arrays in one file."""
    if path.suffix != ".bin":  # safetensors are only mapped, and Paddle's format has no header
        return {name: array.shape for name, array in read_arrays(path).items()}
    with _reading(path), path.open("rb") as file:
        return torch_shapes(file)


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


def as_float32(array: np.ndarray) -> np.ndarray:
    """Return a stored array as contiguous float32."""
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return np.ascontiguousarray(array, np.float32)


def read_weights(paths: Sequence[Path], family: Family, shape: EncoderConfig) -> StoredWeights:
    """Return the weights in `paths`, with PaddleNLP's names, and linear layers as [inputs, outputs]."""
    arrays = {name: array for path in paths for name, array in read_arrays(path).items()}
    if not any("encoder.layers." in name for name in arrays):
        arrays = {renamed(name, family): array for name, array in arrays.items()}
        if _has_torch_layout(arrays, paths[0], shape):
            arrays = {name: array if "embeddings." in name else array.T for name, array in arrays.items()}
    # ELECTRA's pretraining saves two models, of which the discriminator is the one to fine-tune.
    tables = sorted((name for name in arrays if name.endswith(WORD_EMBEDDINGS)), key=lambda n: "generator" in n)
    if not tables:
        raise InputError(f"{paths[0]} has no {WORD_EMBEDDINGS}; use the weights that belong to its config")
    prefix = tables[0].removesuffix(WORD_EMBEDDINGS)
    kept = {name: array for name, array in arrays.items() if not name.endswith(BUFFERS)}
    return StoredWeights(
        bare={name.removeprefix(prefix): array for name, array in kept.items() if name.startswith(prefix)},
        head={name: array for name, array in kept.items() if not name.startswith(prefix)},
        prefix=prefix,
    )


def renamed(name: str, family: Family) -> str:
    """Return PaddleNLP's name for a weight of Hugging Face's."""
    for theirs, ours in family.weight_names.items():
        name = name.replace(theirs, ours)
    path, dot, last = name.rpartition(".")
    return path + dot + OLD_NORM_NAMES.get(last, last)


def _has_torch_layout(arrays: Mapping[str, np.ndarray], path: Path, shape: EncoderConfig) -> bool:
    """PaddleNLP's XLM-RoBERTa has Hugging Face's names but Paddle's layout, even in safetensors."""
    first = next((array for name, array in arrays.items() if name.endswith(".0.linear1.weight")), None)
    if first is None or first.shape == first.shape[::-1]:
        return path.suffix != ".pdparams"
    return first.shape[-1] == shape.hidden_size


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    # The library checks the header against the file. It would copy each array, and lacks bfloat16.
    with safe_open(path, framework="np") as checked:
        names = checked.keys()
    data = np.asarray(np.memmap(path, np.uint8, mode="r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header, arrays = json.loads(data[8:start].tobytes()), {}
    for name in names:
        begin, end = header[name]["data_offsets"]
        values = data[start + begin : start + end].view(SAFETENSORS_TYPES[header[name]["dtype"]])
        arrays[name] = values.reshape(header[name]["shape"])
    return arrays
