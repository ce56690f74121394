"""Sets up the server's log, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from foveal.config.settings import ServerSettings
from foveal.utils.log_format import TextFormatter


class _JsonFormatter(logging.Formatter):
    """Writes one object for each record, with any `fields` that it was given."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def configure(options: ServerSettings) -> None:
    handler = logging.StreamHandler()
    if options.log_format == "json":
        handler.setFormatter(_JsonFormatter())
    else:
        handler.setFormatter(TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("foveal").setLevel(logging.INFO)
    if options.uvicorn_log_level in ("trace", "debug"):
        logging.getLogger("uvicorn").setLevel(logging.DEBUG)
