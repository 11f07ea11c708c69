"""What people see: text that cannot drive their terminal, logs and progress bars."""

import logging
import os
import re
import signal
import sys

# Control characters, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = "\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_LINE = re.compile(f"[\x00-\x1f{_UNSAFE}]")
_UNSAFE_IN_PAGE = re.compile(f"[\x00-\x08\x0b-\x1f{_UNSAFE}]")


def printable(text: str, *, multiline: bool = False) -> str:
    """Spell control characters out, as `\\x1b`. `multiline` keeps newlines and tabs."""
    pattern = _UNSAFE_IN_PAGE if multiline else _UNSAFE_IN_LINE
    return pattern.sub(lambda found: ascii(found[0])[1:-1], text)


def write_json(line: bytes) -> None:
    """Write lines of JSON to standard output.

    JSON lets DEL and the C1 controls through, so a terminal gets them as `\\u` escapes.
    """
    if sys.stdout.isatty():
        line = _UNSAFE_IN_PAGE.sub(lambda found: f"\\u{ord(found[0]):04x}", line.decode()).encode()
    try:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. End quietly, as other tools do.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def print_heading(text: str) -> None:
    """Print a line that stands out on a terminal, and is plain in a file."""
    print(f"\x1b[1m{text}\x1b[0m" if sys.stdout.isatty() else text)


def say(message: str) -> None:
    """Tell the user something, on standard error."""
    print(printable(message, multiline=True), file=sys.stderr, flush=True)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            say(label + self.format(record))
        except OSError:
            self.handleError(record)


def log_to_stderr(level: int = logging.INFO) -> None:
    logger = logging.getLogger("logitd")
    logger.handlers = [_LogHandler()]
    logger.setLevel(level)
    logger.propagate = False
