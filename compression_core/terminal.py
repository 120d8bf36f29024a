"""Messages for the user. They go to the `slimline` logger, which the commands show on the terminal."""

from __future__ import annotations

import logging

LOGGER = logging.getLogger("slimline")


def say(text: str = "") -> None:
    LOGGER.info(text)


def warn(text: str) -> None:
    """Log a warning, which a run also records in its report."""
    LOGGER.warning(text)
