"""Read pickled weights, PyTorch's and Paddle's, without running anything that they name.

A pickle may name only the few things that describe a tensor, and gets our own inert stand-ins for them.
"""

from __future__ import annotations

import math
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

# NumPy has no bfloat16, so it is read as uint16, which is also how Paddle saves it.
STORAGE_TYPES = {
    "Float": "<f4",
    "Half": "<f2",
    "BFloat16": "<u2",
    "Double": "<f8",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


class ForbiddenPickleError(pickle.UnpicklingError):
    """The pickle names something that is not part of a tensor."""


class _Dict(dict):
    """Stands in for OrderedDict, on which PyTorch sets attributes."""


class _NumberType:
    """Stands in for `numpy.dtype`, which can also describe pointers to objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple) -> None:
        self.order = state[1]

    def resolve(self) -> np.dtype:
        dtype = np.dtype(self.code).newbyteorder(self.order)
        if dtype.kind not in "fiub":
            raise ForbiddenPickleError(f"an array of {dtype}")
        return dtype


class _Array:
    """Stands in for `numpy.ndarray`."""

    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        data = data.encode("latin1") if isinstance(data, str) else data
        self.values = np.frombuffer(data, dtype.resolve()).reshape(shape, order="F" if fortran else "C")


def _array_from_buffer(data: bytes, dtype: _NumberType, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


@dataclass
class _View:
    """A PyTorch tensor: a strided view of a storage that is read later."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, values: np.ndarray) -> np.ndarray:
        # This constructor, unlike `as_strided`, refuses a view that reaches outside its buffer.
        size = values.itemsize
        if min(self.offset, *self.strides, 0) < 0 or math.prod(self.shape) > max(values.size, 2**20):
            raise ValueError("a tensor lies outside its storage")
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, values.dtype, values, self.offset * size, strides)


_STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": _Dict,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "__builtin__.bytes": lambda: b"",
    "builtins.tuple": tuple,
    "numpy.dtype": _NumberType,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "torch._utils._rebuild_tensor": _View,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch.{name}Storage": code for name, code in STORAGE_TYPES.items()},
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storage_types: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if path not in _STAND_INS:
            raise ForbiddenPickleError(path)
        return _STAND_INS[path]

    def persistent_load(self, pid: tuple) -> str:
        _, code, key, *_ = pid
        self.storage_types[key] = _NumberType(code).resolve()
        return key


def read_paddle(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in a `.pdparams` file."""
    with path.open("rb") as file:
        state = _Unpickler(file).load()
    # Some versions of Paddle pair each array with its internal name.
    unpaired = {name: value[-1] if isinstance(value, tuple) else value for name, value in state.items()}
    return {name: value.values for name, value in unpaired.items() if isinstance(value, _Array)}


def read_torch(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in a `pytorch_model.bin`."""
    with path.open("rb") as file:
        archive = _zip_root(file)
        views, types = _read_views(file, archive)
        if archive:
            storages = {key: np.frombuffer((archive / "data" / key).read_bytes(), types[key]) for key in types}
        else:
            storages = {}
            for key in _Unpickler(file).load():
                count = int.from_bytes(file.read(8), "little")
                storages[key] = np.frombuffer(file.read(count * types[key].itemsize), types[key], count)
    return {name: view.of(storages[view.storage]) for name, view in views.items()}


def torch_shapes(file: IO[bytes]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays in a `pytorch_model.bin`, without reading their values."""
    return {name: tuple(view.shape) for name, view in _read_views(file, _zip_root(file))[0].items()}


def _zip_root(file: IO[bytes]) -> zipfile.Path | None:
    """Return the one folder in the archive that PyTorch writes since 1.6, or None for its older stream of pickles."""
    zipped = file.read(2) == b"PK"
    file.seek(0)
    return next(zipfile.Path(file).iterdir()) if zipped else None


def _read_views(file: IO[bytes], archive: zipfile.Path | None) -> tuple[dict[str, _View], dict[str, np.dtype]]:
    """Return a PyTorch file's tensors, and the number type of each of their storages."""
    if archive is None:
        for _ in ("magic number", "version", "system"):
            _Unpickler(file).load()
    unpickler = _Unpickler((archive / "data.pkl").open("rb") if archive else file)
    state = unpickler.load()
    return {name: view for name, view in state.items() if isinstance(view, _View)}, unpickler.storage_types
