"""Escapes text for Markdown, only where a renderer would hide or change it.

Docling leaves table cells unescaped, and links, stars and backticks everywhere.
"""

import html
import re
from copy import deepcopy

from foveal.cli.convert import words
from foveal.cli.convert.doctags import CELLS, Element

_INLINE_SYNTAX = re.compile(
    r"""
    \\(?=[!-/:-@\[-`{-~]|$)  # a backslash that would escape something
    | [_`]
    | (?<!\ )\* | \*(?!\ )  # a star between spaces is safe
    | ~(?=~)
    | (?<=\])\(  # a link's address
    """,
    re.VERBOSE,
)
_BLOCK_SYNTAX = re.compile(
    r"""
    \#{1,6}(\ |$)  # a heading
    | [-+](\ |$)  # a bullet
    | [-=:|\ ]+$  # a rule, or the line under a heading or a table's head
    | \[[^\]]*(\]:|$)  # the definition of a link, which is not shown at all
    """,
    re.VERBOSE,
)
_LIST_NUMBER = re.compile(r"\A([0-9]{1,9})([.)](?: |$))")
_CLOSING_HASHES = re.compile(r"(?<![^ ])#+$")


def escape_line(text: str) -> str:
    """Returns text for the middle of a line."""
    return html.escape(_INLINE_SYNTAX.sub(r"\\\g<0>", " ".join(text.split())), quote=False)


def escape_page(page: Element, escapes_numbers: bool) -> Element:
    """Returns a copy of a page whose texts are Markdown.

    A text that begins like an item, with "3. ", is left so unless `escapes_numbers` is set.
    """
    page = deepcopy(page)
    for element in page.walk():
        if element.name == "formula":
            _protect_formula(element)
        elif element.name in CELLS:
            element.text = escape_line(element.text)
        elif element.name.startswith(("title", "section_header")):
            element.text = _CLOSING_HASHES.sub(r"\\\g<0>", escape_line(element.text))
        elif element.name != "code":
            element.text = _escape_block(element.text, escapes_numbers)
    return page


def _escape_block(text: str, escapes_numbers: bool) -> str:
    lines: list[str] = []
    for line in filter(None, map(escape_line, text.splitlines())):
        if _BLOCK_SYNTAX.match(line):
            line = f"\\{line}"
        elif lines or escapes_numbers:
            line = _LIST_NUMBER.sub(r"\1\\\2", line)
        lines.append(line)
    return "\n".join(lines)


def _protect_formula(formula: Element) -> None:
    """Makes code of a formula that a renderer without mathematics would take for HTML or a link.

    LaTeX cannot be escaped.
    """
    shown = words.shown_by_markdown(f"$${formula.text}$$")
    if words.find_missing([formula.text], [shown]):
        formula.name = "code"
