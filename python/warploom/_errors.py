class Error(RuntimeError):
    """Anything that Warploom reports."""


class InvalidArgumentError(Error, ValueError):
    """The call is wrong. Nothing was written."""


class UnavailableError(Error):
    """The driver, a GPU or NVRTC is missing. The message says how to get it."""
