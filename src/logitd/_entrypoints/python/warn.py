"""Passes a reply's warnings to Python's `warnings`."""

import inspect
import warnings
from collections.abc import Iterable

from logitd._protocol.replies import ReplyWarning


def warn(listed: Iterable[ReplyWarning] | None) -> None:
    """Issues each warning at the caller's own line."""
    for warning in listed or ():
        frame, level = inspect.currentframe(), 1
        while frame is not None and frame.f_globals.get("__name__", "").startswith("logitd."):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"{warning.code}: {warning.message}", stacklevel=level)
