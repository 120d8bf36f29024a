"""What reaches the terminal: our own lines and progress bars, and none of the frameworks' noise."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from compression_core.terminal import LOGGER


@dataclass
class _Terminal:
    """Where our own output goes while the process's streams point at a log file."""

    out: TextIO | None = None
    err: TextIO | None = None
    log: Path | None = None
    descriptors: tuple[int, int] = (1, 2)  # where 1 and 2 pointed before


_terminal = _Terminal()


def _print(text: str, stream: TextIO) -> None:
    """A run goes on when its reader, such as `head`, has left."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class _Messages(logging.Handler):
    """Shows each message clear of any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        errors = _terminal.err or sys.stderr
        with tqdm.external_write_mode(file=errors):
            if record.levelno < logging.WARNING:
                _print(record.getMessage(), _terminal.out or sys.stdout)
            else:
                _print(f"warning: {record.getMessage()}", errors)


_MESSAGES = _Messages()


def show_messages() -> None:
    """Send the `slimline` logger to the terminal."""
    LOGGER.addHandler(_MESSAGES)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False  # PaddleNLP gives the root logger a handler of its own


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that receives every warning that is logged inside the block."""
    found: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())  # type: ignore[method-assign]
    LOGGER.addHandler(handler)
    try:
        yield found
    finally:
        LOGGER.removeHandler(handler)


def progress(items: Iterable[Any], title: str, total: int | None = None) -> tqdm:
    """Wrap `items` in a bar with the time left. In a log file, it is a plain line every half minute."""
    stream = _terminal.err or sys.stderr
    layout = "{desc}: {percentage:3.0f}% |{bar:24}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
    if stream.isatty():
        return tqdm(items, title, total, file=stream, bar_format=layout, leave=False, smoothing=0.05)
    return tqdm(
        items, title, total, file=_Lines(stream), bar_format=layout, mininterval=30, maxinterval=60,
        delay=5, leave=False, position=0, ascii=" #", smoothing=0.05,
    )  # fmt: skip


@dataclass
class _Lines:
    """A stream on which each redrawing of a bar is a line of its own."""

    stream: TextIO

    def write(self, text: str) -> None:
        if text.strip():
            _print(text.strip(), self.stream)

    def flush(self) -> None:
        self.stream.flush()


@contextmanager
def noise_to(log: Path) -> Iterator[None]:
    """Send whatever the frameworks print inside the block, from Python or from C++, to `log`."""
    if _terminal.out is not None:
        yield
        return
    streams, root = (sys.stdout, sys.stderr), logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    # The log stays open afterwards: libraries that are imported in the block keep `sys.stderr` for good.
    sink = log.open("a", encoding="utf-8", buffering=1)
    with _redirected(sink, sink, (sink.fileno(), sink.fileno())) as saved, warnings.catch_warnings():
        _terminal.out, _terminal.err = (_reopened(stream, saved) for stream in streams)
        _terminal.descriptors, _terminal.log = saved, log
        try:
            yield
        finally:
            _terminal.out = _terminal.err = _terminal.log = None
            root.setLevel(level)  # importing PaddleNLP configures the root logger
            root.handlers[:] = handlers


def noise_file() -> Path | None:
    """Return the file that the frameworks are printing to, if there is one."""
    return _terminal.log


def unmuted() -> AbstractContextManager[object]:
    """Let what the user's own code prints or logs inside the block reach the terminal again."""
    if _terminal.out is None or _terminal.err is None:
        return nullcontext()
    return _redirected(_terminal.out, _terminal.err, _terminal.descriptors)


@contextmanager
def _redirected(out: TextIO, err: TextIO, descriptors: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Redirect Python's streams, and descriptors 1 and 2. Yield descriptors of where those two pointed before."""

    def point_at(targets: tuple[int, int]) -> None:
        for stream in (sys.stdout, sys.stderr, out, err):
            stream.flush()
        os.dup2(targets[0], 1)
        os.dup2(targets[1], 2)

    saved = os.dup(1), os.dup(2)
    try:
        point_at(descriptors)
        with redirect_stdout(out), redirect_stderr(err):
            yield saved
    finally:
        point_at(saved)
        for descriptor in saved:
            os.close(descriptor)


def _reopened(stream: TextIO, saved: tuple[int, int]) -> TextIO:
    """Return a stream that still reaches the place that `stream` does once descriptors 1 and 2 have moved."""
    try:
        number = stream.fileno()
    except (OSError, ValueError):
        return stream
    if number not in (1, 2):
        return stream
    return os.fdopen(saved[number - 1], "w", encoding=stream.encoding, errors="replace", closefd=False)
