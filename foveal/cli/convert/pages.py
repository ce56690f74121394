"""Has a model read one page, checks it against the text layer, and may try once more."""

import asyncio
import re
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from foveal.cli.batch.loader import MediaLoader
from foveal.cli.batch.question import Question
from foveal.cli.client.base import Answer, Client, explained
from foveal.cli.convert.coverage import Regions, check_page
from foveal.errors import EngineError, RequestError
from foveal.mm.pdf_text import TextLayer, TextLine
from foveal.protocol.chat import MediaFile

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
    is_poor: bool = False  # its fault is only that it falls short of the text layer
    coverage: float | None = None
    added: tuple[TextLine, ...] = ()  # what it lacks of the text layer
    mean_logprob: float | None = None
    num_tokens: int | None = None
    seconds: float | None = None  # of all its tries


def first_question(
    prompt: str,
    writes_doctags: bool,
    max_tokens: int,
    max_image_tokens: int | None,
    wants_logprobs: bool,
) -> Question:
    sampling = _FIRST_TRY | {"skip_special_tokens": not writes_doctags}
    if wants_logprobs:
        sampling["logprobs"] = True
    return Question(prompt, "high", max_tokens, max_image_tokens, sampling=sampling)


@dataclass(frozen=True)
class PageReader:
    client: Client
    loader: MediaLoader
    question: Question  # of the first try
    uses_text_layer: bool

    async def read(self, file: MediaFile, page: int | None) -> Page:
        layer = TextLayer()
        try:
            if self.uses_text_layer:
                layer = await self.loader.read_text(file, page)
        except RequestError as error:
            return Page("", explained(error))
        await self.client.start()  # so that no page's time has the model's loading
        started = time.perf_counter()
        question = self.question
        if layer.lines:
            prediction = {"type": "content", "content": layer.text}
            question = replace(question, sampling=question.sampling | {"prediction": prediction})
        best = await self._try(question, file, page, layer)
        if best.fault:
            sampling = question.sampling | _SECOND_TRY
            question = replace(question, max_tokens=2 * question.max_tokens, sampling=sampling)
            second = await self._try(question, file, page, layer)
            best = max(second, best, key=_rank)
        return best._replace(seconds=time.perf_counter() - started)

    async def _try(
        self, question: Question, file: MediaFile, page: int | None, layer: TextLayer
    ) -> Page:
        try:
            answer = await question.ask(self.client, self.loader, file, page)
        except (RequestError, EngineError) as error:
            check = await asyncio.to_thread(check_page, "", Regions(), layer)
            return Page("", explained(error), added=check.missing)
        return await asyncio.to_thread(_judge, answer, layer)


def is_empty(answer: str) -> bool:
    return not re.sub(r"</?doctag>|\s", "", answer)


def _judge(answer: Answer, layer: TextLayer) -> Page:
    from foveal.cli.convert.tree import read_written  # Docling takes a second to import

    fault = _FAULTS.get(answer.finish_reason)
    written, regions = read_written(answer.text)
    check = check_page(written, regions, layer, has_failed=bool(fault))
    is_poor = check.is_poor and not fault
    if is_poor:
        fault = f"the model read {check.coverage:.0%} of its text layer, so the rest is from that"
    elif not fault and is_empty(answer.text) and layer.lines and not layer.is_scan:
        fault = "the model wrote nothing, though it has text"
    return Page(
        text=answer.text,
        fault=fault,
        is_poor=is_poor,
        coverage=check.coverage,
        added=check.missing,
        mean_logprob=answer.mean_logprob,
        num_tokens=answer.completion_tokens,
    )


def _rank(page: Page) -> tuple[bool, bool, float]:
    return not page.fault, bool(page.text), page.coverage or 0
