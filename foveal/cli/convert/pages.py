"""Has a model read one page, and tries once more in another way if that goes wrong."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from foveal.cli.batch.asker import Asker, Picture, Request, ask_patiently, explained, user_message
from foveal.errors import EngineError, RequestError

DOCTAGS_PROMPT = "Convert this page to docling."
MARKDOWN_PROMPT = (
    "Convert this page to Markdown, in reading order, with its headings, lists and tables, and its "
    "formulas in LaTeX. Write nothing else."
)
FAILURE_MARK = "Not converted in full"
# The count is high because a table may have many empty cells in a row.
_FIRST_TRY = {"temperature": 0, "repetition_detection": {"max_pattern_size": 200, "min_count": 30}}
_SECOND_TRY = {"repetition_penalty": 1.1, "no_repeat_ngram_size": 40, "no_repeat_window": 400}
_FAULTS = {
    "length": "its text was cut off by --max-tokens or --max-model-len",
    "repetition": "the model fell into a loop",
}


class Page(NamedTuple):
    text: str  # as the model wrote it
    fault: str | None = None  # why it is not whole


class Section(NamedTuple):
    """A page in its place in an output."""

    text: str  # DocTags or Markdown
    mark: str | None = None  # tells the reader what is missing here
    page: int | None = None  # within its file


@dataclass(frozen=True)
class PageReader:
    asker: Asker
    prompt: str
    writes_doctags: bool
    max_tokens: int
    max_image_tokens: int | None

    async def read(self, picture: Picture, text_layer: str) -> Page:
        request: Request = {"messages": [user_message([picture], self.prompt, "high")]}
        request |= _FIRST_TRY | {"max_tokens": self.max_tokens}
        request["skip_special_tokens"] = not self.writes_doctags
        request["max_image_tokens"] = self.max_image_tokens
        if text_layer:
            request["prediction"] = {"type": "content", "content": text_layer}
        if not (first := await self._try(request, text_layer)).fault:
            return first
        longer = {"max_tokens": 2 * self.max_tokens}
        second = await self._try(request | _SECOND_TRY | longer, text_layer)
        return first if second.fault and not second.text else second

    async def _try(self, request: Request, text_layer: str) -> Page:
        try:
            answer = await ask_patiently(self.asker, request)
        except (RequestError, EngineError) as error:
            return Page("", explained(error))
        is_empty = not re.sub(r"</?doctag>|\s", "", answer.text)
        fault = "the model wrote nothing, though it has text" if is_empty and text_layer else None
        return Page(answer.text, _FAULTS.get(answer.finish_reason, fault))
