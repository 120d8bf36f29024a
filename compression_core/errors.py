"""The errors that end a run with a message in place of a traceback."""


class InputError(ValueError):
    """The user's options, data or model are wrong. The message names the cause and the remedy."""


class WriteError(OSError):
    """A result could not be written. What was written before it is whole."""


class CheckError(RuntimeError):
    """A model failed one of our own checks, so the run stops rather than hand it over."""
