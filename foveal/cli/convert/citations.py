"""Names a source in the outputs, which other people and programs will read."""

import json
import re

from foveal.protocol.chat import is_link

_USER = re.compile(r"(?<=://)[^/?#]*@")
_PARAMETER = re.compile(r"([?&][^=&#]*)=[^&#]*")
_SECRET_WORD = re.compile("sig|token|jwt|key|secret|credential|pass|pwd|auth")
_HARMLESS_WORD = re.compile("author(?!i[sz])|design|assign|keyword|passage")  # which contain one
# These are line breaks to some readers of JSON lines.
_BREAKS_A_LINE = re.compile("[\x85\u2028\u2029]")
_BREAKS_A_COMMENT = re.compile(r"[<>]|-(?=-)")


def cite(source: str) -> str:
    """Returns a source as it was given, but for a link's secrets and a data URL's data."""
    if source.startswith("data:"):
        return "data:"
    if is_link(source):
        source = _PARAMETER.sub(_without_secret, _USER.sub("", source, count=1))
    return source.encode(errors="replace").decode()


def as_json_line(row: dict[str, object]) -> str:
    return _BREAKS_A_LINE.sub(_escape, json.dumps(row, ensure_ascii=False)) + "\n"


def as_comment(source: str, page: int | None) -> str:
    """Returns the mark of a page's start. In JSON's own escapes, no name can end the comment."""
    citation = as_json_line({"source": source, "page": page}).rstrip()
    return f"<!-- {_BREAKS_A_COMMENT.sub(_escape, citation)} -->"


def _without_secret(parameter: re.Match[str]) -> str:
    name = _HARMLESS_WORD.sub(" ", parameter[1].lower())
    return f"{parameter[1]}=..." if _SECRET_WORD.search(name) else parameter[0]


def _escape(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"
