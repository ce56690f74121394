"""Has a model read one page, and tries once more in another way if that goes wrong."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.question import Question
from foveal.cli.client.base import Client, explained
from foveal.errors import EngineError, RequestError
from foveal.protocol.chat import MediaFile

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


def first_question(
    prompt: str, writes_doctags: bool, max_tokens: int, max_image_tokens: int | None
) -> Question:
    sampling = _FIRST_TRY | {"skip_special_tokens": not writes_doctags}
    return Question(prompt, "high", max_tokens, max_image_tokens, sampling=sampling)


@dataclass(frozen=True)
class PageReader:
    client: Client
    loader: MediaLoader
    question: Question  # of the first try

    async def read(self, file: MediaFile, page: int | None) -> Page:
        try:
            text_layer = await self.loader.read_text(file, page)
        except RequestError as error:
            return Page("", explained(error))
        question = self.question
        if text_layer:
            prediction = {"type": "content", "content": text_layer}
            question = replace(question, sampling=question.sampling | {"prediction": prediction})
        first = await self._try(question, file, page, text_layer)
        if not first.fault:
            return first
        question = replace(
            question, max_tokens=2 * question.max_tokens, sampling=question.sampling | _SECOND_TRY
        )
        second = await self._try(question, file, page, text_layer)
        return first if second.fault and not second.text else second

    async def _try(
        self, question: Question, file: MediaFile, page: int | None, text_layer: str
    ) -> Page:
        try:
            answer = await question.ask(self.client, self.loader, file, page)
        except (RequestError, EngineError) as error:
            return Page("", explained(error))
        is_empty = not re.sub(r"</?doctag>|\s", "", answer.text)
        fault = "the model wrote nothing, though it has text" if is_empty and text_layer else None
        return Page(answer.text, _FAULTS.get(answer.finish_reason, fault))
