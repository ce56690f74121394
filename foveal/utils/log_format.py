"""Formats log records so that a caller's text cannot forge a line or control a terminal."""

import logging

_TRACEBACK_MARGIN = "  | "


class TextFormatter(logging.Formatter):
    """Writes a record as one line of printable text, with any traceback behind a margin."""

    def format(self, record: logging.LogRecord) -> str:
        record.message = record.getMessage()
        record.asctime = self.formatTime(record)
        lines = [self.formatMessage(record)]
        if record.exc_info:
            traceback = self.formatException(record.exc_info)
            lines += [_TRACEBACK_MARGIN + line for line in traceback.split("\n")]
        return "\n".join(map(_printable, lines))


def log_to_stderr(name: str | None = None) -> None:
    """Writes a logger's bare messages to standard error. The default is the root logger."""
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter())
    logging.getLogger(name).addHandler(handler)


def _printable(line: str) -> str:
    """Returns the line with each character that is not printable as Python would write it."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
