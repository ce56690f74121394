"""Parses DocTags into elements, whatever their state.

Docling's own parser takes every `<` for the start of a tag, and drops what it does not expect.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from docling_core.types.doc import PictureClassificationLabel
from docling_core.types.doc.tokens import DocumentToken

from foveal.cli.convert.sections import LinkedImage
from foveal.mm.boxes import Box

GRID = 500  # a box's coordinates run up to this
LISTS = {"ordered_list", "unordered_list"}
FIGURES = {"picture", "chart"}
NOTES = {"caption", "footnote"}
CELLS_WITH_TEXT = {"fcel", "ched", "rhed", "srow"}
CELLS = CELLS_WITH_TEXT | {"ecel", "lcel", "ucel", "xcel"}
TABLE_TOKENS = CELLS | {"nl"}

# These only hold other elements, and add nothing to them.
_WRAPPERS = {"document_index", "form", "group", "references", "table"}
_CONTAINERS = LISTS | FIGURES | _WRAPPERS | {"otsl", "inline", "key_value_region"}
_PAGE_TOKENS = {"doctag", "page_break"}
_LEAVES = {token.value for token in DocumentToken} - _CONTAINERS - _PAGE_TOKENS
_OLD_PICTURE_CLASSES = {
    "line": "line_chart",
    "dot_line": "line_chart",
    "vbar_categorical": "bar_chart",
    "hbar_categorical": "bar_chart",
}
_PICTURE_CLASSES = {label.value: label.value for label in PictureClassificationLabel}
_PICTURE_CLASSES |= _OLD_PICTURE_CLASSES

# granite-docling's tokenizer has a few tags that Docling's list lacks.
_NAMES = {token.strip("</>") for token in DocumentToken.get_special_tokens((0, 0))}
_NAMES |= _WRAPPERS | set(_PICTURE_CLASSES) | {"section_header_level_6"}
_NUMBERED = r"(?:loc|rec|link|key|value)_[0-9]{1,9}"
_TAG = re.compile(rf"<(/?)({_NUMBERED}|{'|'.join(map(re.escape, sorted(_NAMES)))})>")
_END_OF_TURN = re.compile(r"<\|(?:end_of_text|end_of_role|pad)\|>|<end_of_utterance>")
_CUT_TAG = re.compile(r"</?(?:loc|rec|link|key|value)_[0-9]*\Z")
_SIGN_OF_DOCTAGS = re.compile(r"\A\s*(?:<doctag>|<otsl>)|(?:<loc_[0-9]+>){4}")
_MAX_DEPTH = 12  # deeper elements become siblings, as exporting them recurses


@dataclass
class Element:
    """An element, which has either text or children. A table's children include its cells."""

    name: str
    text: str = ""
    box: list[float] = field(default_factory=list)  # left, top, right and bottom, out of GRID
    label: str | None = None  # the language of code, or the class of a picture
    image: LinkedImage | None = None  # of a figure
    links: list[int] = field(default_factory=list)  # from a key to its values
    children: list["Element"] = field(default_factory=list)

    @property
    def page_box(self) -> Box | None:
        """Its box in fractions of the page, if the model gave all four sides."""
        if len(self.box) < 4:
            return None
        fractions = [side / GRID for side in self.box]
        return Box(*fractions)

    def walk(self) -> Iterator["Element"]:
        yield self
        for child in self.children:
            yield from child.walk()


class _Token(NamedTuple):
    source: str
    name: str = ""  # empty for text
    is_closer: bool = False


def is_doctags(text: str) -> bool:
    return bool(_SIGN_OF_DOCTAGS.search(text))


def parse(text: str) -> Element:
    """Returns a page's elements, as the children of one."""
    return _Parser(_tokenize(text)).parse()


def text_runs(text: str) -> list[str]:
    """Returns all the text between tags, with no regard to their structure."""
    return [token.source for token in _tokenize(text) if not token.name]


def is_field(name: str) -> bool:
    """Says whether an element is one of the keys or values of a key-value region."""
    return bool(re.fullmatch(r"(key|value)_[0-9]+", name))


def _tokenize(text: str) -> list[_Token]:
    text = _CUT_TAG.sub("", _END_OF_TURN.sub(" ", text))
    tokens = []
    end = 0
    for tag in _TAG.finditer(text):
        if tag.start() > end:
            tokens.append(_Token(text[end : tag.start()]))
        tokens.append(_Token(tag[0], name=tag[2], is_closer=bool(tag[1])))
        end = tag.end()
    if end < len(text):
        tokens.append(_Token(text[end:]))
    return tokens


def _is_leaf(name: str) -> bool:
    return name in _LEAVES or name.startswith("section_header_level_") or is_field(name)


def _is_attribute(token: _Token) -> bool:
    return token.name.startswith(("loc_", "rec_", "link_"))


def _add_attribute(element: Element, token: _Token) -> None:
    kind, _, number = token.name.partition("_")
    if kind == "link":
        element.links.append(int(number))
    elif kind == "loc" and len(element.box) < 4:
        element.box.append(int(number))
    if element.text:
        element.text += " "  # or the words on either side would become one


def _trimmed(element: Element) -> str:
    if element.name != "code":
        return element.text.strip()
    return element.text.rstrip().lstrip("\n")  # its first line may be indented


class _Parser:
    """Builds the tree of one page.

    DocTags have no escapes, and a page about HTML says `<title>` or `<table>`. So within text, a
    tag is text too, unless it ends its element or begins one that has a place on the page.
    """

    def __init__(self, tokens: list[_Token]) -> None:
        self._tokens = tokens
        self._position = 0
        self._page = Element("doctag")
        self._open = [self._page]
        self._loose_text: Element | None = None  # that is being read outside any element

    def parse(self) -> Element:
        while self._position < len(self._tokens):
            self._position += 1
            self._read(self._position - 1)
        for element in self._page.walk():
            element.text = _trimmed(element)
        return self._page

    def _read(self, index: int) -> None:
        token = self._tokens[index]
        parent = self._open[-1]
        if _is_attribute(token):
            _add_attribute(self._open_cell() or self._loose_text or parent, token)
        elif self._is_picture_class(index):
            parent.label = _PICTURE_CLASSES[token.name]
        elif self._is_text(index):
            self._add_text(token.source)
        else:
            self._loose_text = None
            if token.is_closer:
                self._close(token.name)
            elif token.name in TABLE_TOKENS:
                self._add_cell(token.name)
            elif token.name in _CONTAINERS:
                self._begin(token.name)
            elif _is_leaf(token.name):
                self._add_leaf(self._read_leaf(token.name))

    def _is_picture_class(self, index: int) -> bool:
        token = self._tokens[index]
        parent = self._open[-1]
        if parent.name not in FIGURES or parent.label or self._loose_text or self._open_cell():
            return False
        if token.is_closer or self._begins_element(index):
            return False
        return token.name in _PICTURE_CLASSES

    def _is_text(self, index: int) -> bool:
        token = self._tokens[index]
        if token.name in TABLE_TOKENS | _PAGE_TOKENS:
            return False
        if token.name not in _CONTAINERS and not _is_leaf(token.name):
            return True
        if not self._open_cell() or self._begins_element(index):
            return False
        return not self._is_open(token.name) if token.is_closer else token.name not in NOTES

    def _begins_element(self, index: int) -> bool:
        """Says whether a tag can only be the start of an element, even in the middle of text."""
        token = self._tokens[index]
        if token.is_closer or not (token.name in _CONTAINERS or _is_leaf(token.name)):
            return False
        following = [later for later in self._tokens[index + 1 : index + 3] if later.source.strip()]
        if not following:
            return False
        if token.name in LISTS and following[0].name == "list_item":
            return True
        return following[0].name.startswith("loc_")

    def _is_open(self, name: str) -> bool:
        return any(element.name == name for element in self._open)

    def _open_cell(self) -> Element | None:
        siblings = self._open[-1].children
        return siblings[-1] if siblings and siblings[-1].name in CELLS else None

    def _add_text(self, text: str) -> None:
        element = self._open_cell() or self._loose_text
        if element:
            element.text += text
        elif text.strip():
            self._loose_text = Element("text", text)
            self._open[-1].children.append(self._loose_text)

    def _add_cell(self, name: str) -> None:
        if self._open[-1].name not in ("otsl", "chart"):
            if name == "nl":
                return
            self._begin("otsl")
        self._open[-1].children.append(Element(name))

    def _add_leaf(self, leaf: Element) -> None:
        cell = self._open_cell()
        if cell and not cell.text.strip() and leaf.name not in NOTES:
            cell.text = f"{leaf.text} "
            return
        if leaf.name == "list_item" and self._open[-1].name not in LISTS:
            self._begin("unordered_list")
        self._open[-1].children.append(leaf)

    def _begin(self, name: str) -> None:
        if len(self._open) > _MAX_DEPTH:
            self._open.pop()
        element = Element(name)
        self._open[-1].children.append(element)
        self._open.append(element)

    def _close(self, name: str) -> None:
        for depth in reversed(range(1, len(self._open))):
            if self._open[depth].name == name:
                del self._open[depth:]
                return

    def _read_leaf(self, name: str) -> Element:
        leaf = Element(name)
        end = self._find_end(name)
        for token in self._tokens[self._position : end]:
            is_first = name == "code" and not (leaf.label or leaf.text.strip())
            if _is_attribute(token):
                _add_attribute(leaf, token)
            elif is_first and token.name.startswith("_"):
                leaf.label = token.name.strip("_")
            else:
                leaf.text += token.source
        self._position = end
        return leaf

    def _find_end(self, name: str) -> int:
        """Returns the index of the token after the text of the leaf that has just begun."""
        depth = 0  # of tags of the same name within the text
        closer = None
        parents_closer = None
        index = self._position
        while index < len(self._tokens) and not self._begins_element(index):
            token = self._tokens[index]
            if token.name == name and not token.is_closer:
                depth += 1
            elif token.name == name:
                closer = index
                if depth == 0 and not self._is_followed_by_text(index):
                    return index
                depth = max(0, depth - 1)
            elif token.is_closer and parents_closer is None and self._is_open(token.name):
                parents_closer = index
            index += 1
        if closer is not None:
            return closer
        return index if parents_closer is None else parents_closer

    def _is_followed_by_text(self, index: int) -> bool:
        return any(
            not token.name and token.source.strip() for token in self._tokens[index + 1 : index + 2]
        )
