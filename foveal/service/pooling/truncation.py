"""Shortens an input's own text, for a caller who has asked for that.

Text is cut before it is rendered. Cutting the tokens would drop the end of the template, where a
model that pools by its last token reads its result.
"""

from collections.abc import Callable
from dataclasses import replace

from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Part
from foveal.protocol.completion import RawPrompts
from foveal.protocol.pooling import Truncation
from foveal.service.served_model import ServedModel
from foveal.service.tasks.task import TaskContext
from foveal.service.trace import Trace

Compose = Callable[[Chat], Chat]  # adds all that goes with an input, such as its prompt


async def cut_text(
    chat: Chat, max_tokens: int, model: ServedModel, keeps_end: bool = False
) -> tuple[Chat, int]:
    """Keeps the first or last `max_tokens` of the text, and counts them. An instruction stays."""
    step = -1 if keeps_end else 1
    num_kept = 0
    messages = []
    for message in chat.messages[::step]:
        parts: list[Part] = []
        for part in message.parts[::step]:
            if isinstance(part, str) and message.role != "system":
                room = max_tokens - num_kept
                part, count = await model.inputs.text_encoder.cut(part, room, keeps_end)
                num_kept += count
            if part != "":
                parts.append(part)
        messages.append(replace(message, parts=tuple(parts[::step])))
    return replace(chat, messages=tuple(messages[::step])), num_kept


async def fit(chat: Chat, compose: Compose, truncation: Truncation, context: TaskContext) -> Chat:
    """Returns an input whose whole prompt is within the limit. Its files must have been fetched."""
    model = context.model
    limit = _find_limit(truncation, model)
    max_text_tokens = limit
    while True:
        chat, num_text_tokens = await cut_text(chat, max_text_tokens, model, truncation.keeps_end)
        trace = Trace()  # as a trial is no part of the request's usage
        prepared = await context.prepare(compose(chat), trace)
        num_tokens = len((await model.inputs.tokenize(prepared, trace)).token_ids)
        if num_tokens <= limit:
            return chat
        max_text_tokens = num_text_tokens - (num_tokens - limit)
        if max_text_tokens <= 0:
            raise RequestError(
                f"cannot be cut to {limit:,} tokens, as {num_tokens - num_text_tokens:,} are not "
                "its own text. Allow more tokens, or send less beside the text.",
                param=chat.param,
                code="context_length_exceeded",
            )


def fit_token_ids(raw: RawPrompts, truncation: Truncation, model: ServedModel) -> RawPrompts:
    """Cuts a list of ids, but not the markers at its ends."""
    (token_ids,) = raw.prompts
    assert not isinstance(token_ids, str)
    excess = len(token_ids) - _find_limit(truncation, model)
    structural_ids = model.inputs.processor.tokenizer.structural_ids
    text_indices = [i for i, token_id in enumerate(token_ids) if token_id not in structural_ids]
    if excess <= 0:
        return raw
    if excess >= len(text_indices):
        raise RequestError("is too few tokens to keep any text.", param=truncation.param)
    dropped = set(text_indices[:excess] if truncation.keeps_end else text_indices[-excess:])
    kept = tuple(token_id for i, token_id in enumerate(token_ids) if i not in dropped)
    return replace(raw, prompts=(kept,))


def _find_limit(truncation: Truncation, model: ServedModel) -> int:
    return min(truncation.max_tokens or model.max_model_len, model.max_model_len)
