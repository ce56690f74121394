"""Builds a prompt for each question. The state's files are fetched and preprocessed once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message, Part
from foveal.protocol.decisions import DecisionRequest, PosedQuestion
from foveal.protocol.prompt import Prompt
from foveal.service.media.loader import CountedImage
from foveal.service.tasks.task import TaskContext
from foveal.service.trace import Trace

_MAX_TOKENS_IN_ALL = 8_000_000  # of the prompts together, though the state is computed once


@dataclass(frozen=True)
class _Expanded:
    """A chat with a part for each of its images, and those."""

    chat: Chat
    images: list[CountedImage]


class PromptBuilder:
    """Makes one request's prompts."""

    def __init__(self, request: DecisionRequest, context: TaskContext) -> None:
        self._num_shared_images = 0
        self._request = request
        self._context = context
        self._inputs = context.model.inputs

    async def build(self) -> list[Prompt]:
        # The answer is read from the first tokens, so the model should not think first.
        state = replace(self._request.state, reasoning_effort="none")
        shared = await self._expand(state)
        salt = self._inputs.choose_salt(shared.chat)
        prompts: list[Prompt] = []
        num_tokens = 0
        for question in self._request.questions:
            prompt = await self._build_one(shared, question, state, salt)
            prompts.append(prompt)
            num_tokens += len(prompt.token_ids)
            if num_tokens > _MAX_TOKENS_IN_ALL:
                raise RequestError(
                    f"make over {_MAX_TOKENS_IN_ALL:,} tokens, with the input counted for each. "
                    f"Send {len(prompts) - 1} or fewer at a time.",
                    param="questions",
                    code="context_length_exceeded",
                )
            self._context.charge_tokens(len(prompt.token_ids))
        self._num_shared_images = len(shared.images)
        return prompts

    def count_shared_tokens(self, prompts: Sequence[Prompt]) -> int:
        """Counts the first tokens that all have. The questions' own images only look the same."""
        ends = [len(commonprefix([prompt.token_ids for prompt in prompts]))]  # noqa: RUF071
        for prompt in prompts:
            ends += [int(image[0]) for image in prompt.mm_positions[self._num_shared_images :]]
        return min(ends)

    async def _build_one(
        self, shared: _Expanded, question: PosedQuestion, options: Chat, salt: str
    ) -> Prompt:
        message = Message("user", question.parts, question.param)
        asked = await self._expand(replace(options, messages=(message,), param=question.param))
        messages = _with_question(shared.chat.messages, asked.chat.messages[0])
        chat = replace(shared.chat, messages=messages)
        text = await self._inputs.render(chat)
        images = shared.images + asked.images
        max_model_len = self._context.model.max_model_len
        is_question_longer = asked.chat.count_characters() > len(text) / 2
        param = question.param if is_question_longer else shared.chat.param
        await self._inputs.text_encoder.check_fits(text, max_model_len, param)
        return await self._inputs.assemble(text, images, salt, param, max_model_len, Trace())

    async def _expand(self, chat: Chat) -> _Expanded:
        context = self._context
        expanded = await context.expand(chat)
        images = await self._inputs.preprocess(expanded, context.model.max_model_len, context.trace)
        context.trace.image_tokens += sum(image.num_tokens for image in images)
        assert isinstance(expanded.source, Chat)
        return _Expanded(expanded.source, images)


def _with_question(messages: Sequence[Message], question: Message) -> tuple[Message, ...]:
    """Adds the question to the user's last turn, or as a new one."""
    if not messages or messages[-1].role != "user":
        return (*messages, question)
    *before, last = messages
    parts: list[Part] = [*last.parts]
    first, *rest = question.parts
    if parts and isinstance(parts[-1], str) and isinstance(first, str):
        first = f"{parts.pop()}\n\n{first}"
    return (*before, replace(last, parts=(*parts, first, *rest)))
