"""The machine: how to make Paddle use it well, and how to describe it in a report."""

from __future__ import annotations

import ctypes
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from compression_core.options import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_AVX512 = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}


def _processor() -> dict[str, str]:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    return {}


def process_count() -> int:
    """Return how many processes Paddle's launcher has started for this run, on all machines."""
    return int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def process_rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", "0")) if process_count() > 1 else 0


def fair_threads(threads: int) -> int:
    """Return how many of `threads` this process may use while the others on its machine are busy too."""
    neighbours = int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))
    return min(threads, max(usable_cores() // neighbours, 1)) if neighbours > 1 else threads


def prepare_for_paddle(threads: int) -> None:
    """Set the variables that Paddle reads when it is imported, unless the user has set them.

    Without them it uses one thread.
    """
    os.environ.setdefault("OMP_NUM_THREADS", str(fair_threads(threads)))
    # Paddle's idle threads would otherwise spin for 200 ms on the cores that ONNX Runtime is about to use.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    use_widest_kernels()
    reuse_memory()


def use_widest_kernels() -> None:
    """Tell Paddle's MKL and NumPy's OpenBLAS what an AMD CPU can do, before they are loaded.

    MKL would take a path that is half or a quarter as fast, and OpenBLAS overlooks AVX-512 on the newest models.
    """
    processor = _processor()
    flags = set(processor.get("flags", "").split()) if processor.get("vendor_id") == "AuthenticAMD" else set()
    if flags >= _AVX512:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7")
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
    elif "avx2" in flags:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def reuse_memory() -> None:
    """Have glibc keep freed tensors for the next. Mapping each one afresh takes longer than a GELU on it does."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 1 << 30)


def release_memory() -> None:
    """Give freed memory back to the system. The C library would keep it, in pieces that larger arrays cannot use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def describe_hardware() -> dict[str, Any]:
    processor = _processor()
    return {
        "cpu": processor.get("model name", platform.machine()),
        "cores": usable_cores(),
        "vnni": bool({"avx512_vnni", "avx_vnni"} & set(processor.get("flags", "").split())),
        "system": platform.system(),
        "processes": process_count(),
    }


def describe_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("slimline", "paddlepaddle", "paddlenlp", "paddleslim", "onnx", "onnxruntime", "tokenizers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
