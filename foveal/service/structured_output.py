"""Chooses a request's grammar and output parsers, and shows its schema to the model."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from foveal.engine.messages import ThinkingBudget
from foveal.errors import EngineError, RequestError
from foveal.grammar.compiler import GrammarRequest
from foveal.grammar.pool import GrammarPool, UnfinishedError
from foveal.grammar.schema import property_names
from foveal.grammar.validation import UnenforcedSchema
from foveal.protocol.chat import Chat, Message
from foveal.protocol.completion import RawPrompts
from foveal.protocol.constraint import Constraint
from foveal.protocol.reasoning import THINK, ReasoningFormat, ReasoningState
from foveal.protocol.sampling import Sampling
from foveal.protocol.tools import ToolChoice, needs_grammar
from foveal.service.output.detokenizer import OutputParsers
from foveal.service.output.reasoning_parser import ReasoningParser
from foveal.tool_formats.base import ToolFormat
from foveal.tool_formats.parser import ToolParser, new_call_id, new_short_call_id
from foveal.tool_formats.registry import DEFAULT_FORMAT

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

# The schemas that a grammar holds to only in part: the answer's under None, and tools' by name.
Unenforced = dict[str | None, UnenforcedSchema]


def with_schema_in_prompt(chat: Chat) -> Chat:
    """Adds the schema to the last message, unless the prompt already describes it.

    A model that has not seen the schema fills its fields blindly. It goes last, so that the images
    before it stay in the prefix cache whatever the schema.
    """
    constraint = chat.constraint
    must_call = chat.tool_choice and chat.tool_choice.is_required
    if not constraint or constraint.kind != "json" or must_call:
        return chat
    note = f"{constraint.description}\n{_schema_note(constraint, chat)}".strip()
    if not note:
        return chat
    *before, last = chat.messages
    if chat.ending == "open turn" and before:
        shown = with_schema_in_prompt(replace(chat, messages=tuple(before), ending="new turn"))
        return replace(chat, messages=(*shown.messages, last))
    if last.role != "user":
        return replace(chat, messages=(*chat.messages, Message("user", (note,), constraint.param)))
    parts = last.parts
    if parts and isinstance(parts[-1], str):
        note = f"{parts[-1]}\n\n{note}"
        parts = parts[:-1]
    return replace(chat, messages=(*before, replace(last, parts=(*parts, note))))


def _schema_note(constraint: Constraint, chat: Chat) -> str:
    """Returns the sentence that asks for the schema, or nothing if the caller already does."""
    messages = [message for message in chat.messages if message.role != "assistant"]
    parts = [part for message in messages for part in message.parts]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if constraint.value == {"type": "object"}:
        return "" if "json" in text.lower() else "Answer with a JSON object."
    names = property_names(constraint.value)
    quoted_words = set(re.findall(r"""(?=["']([^"'\n]+)["'])""", text))
    if names and names <= quoted_words:
        return ""
    schema = json.dumps(constraint.value, ensure_ascii=False)
    if "".join(schema.split()) in "".join(text.split()):
        return ""
    return f"Answer with JSON that follows this schema:\n{schema}"


@dataclass(frozen=True)
class StructuredOutput:
    """One request's grammar, and what its output parsers need to know."""

    grammar: str | None
    source: Chat | RawPrompts
    processor: "Processor"
    reasoning: ReasoningState
    answer_prefix: str
    tool_format: ToolFormat
    unenforced: Unenforced = field(default_factory=dict)
    is_grammar_slow: bool = False  # to compile

    def thinking_budget(self, num_tokens: int) -> ThinkingBudget | None:
        """Returns the engine's limit on reasoning, or None if there is no limit or no reasoning."""
        tags = self.processor.reasoning_format
        encode = self.processor.tokenizer.encode
        if num_tokens < 0 or not tags or self.reasoning == "never":
            return None
        start = () if self.reasoning == "begun" else tuple(encode(tags.start))
        return ThinkingBudget(num_tokens, start, tuple(encode(tags.end)))

    def new_parsers(self) -> OutputParsers:
        """Returns the parsers for one choice."""
        chat = self.source
        tags = self.processor.reasoning_format
        # A grammar counts a marker as text, so the answer must keep it.
        is_parsed = self.grammar or (isinstance(chat, Chat) and (tags or chat.tool_choice))
        marker_ids = self.processor.marker_ids if is_parsed else frozenset()
        parsers = OutputParsers(answer_prefix=self.answer_prefix, marker_ids=marker_ids)
        if not isinstance(chat, Chat):
            return parsers
        if tags:
            # A constrained answer ends where its grammar does, with no tag after it.
            tags = replace(tags, answer_end="") if chat.constraint else tags
            reasoning_parser = ReasoningParser(self.reasoning == "begun", tags)
            parsers = replace(parsers, reasoning_parser=reasoning_parser)
        choice = chat.tool_choice
        if choice:
            parser = self._new_tool_parser(chat, choice)
            parsers = replace(parsers, tool_parser=parser, is_parallel=choice.is_parallel)
        return parsers

    def _new_tool_parser(self, chat: Chat, choice: ToolChoice) -> ToolParser:
        rules = self.processor.call_rules
        new_id = new_short_call_id if rules and rules.needs_short_ids else new_call_id
        return ToolParser(self.tool_format, choice, new_id, chat.constraint is not None)


class StructuredOutputBuilder:
    """Has each grammar written and compiled in a child first, so that none can crash the engine."""

    def __init__(self, processor: "Processor", pool: GrammarPool) -> None:
        self._processor = processor
        self._pool = pool

    async def build(
        self, source: Chat | RawPrompts, prompt: str, sampling: Sampling
    ) -> StructuredOutput:
        """Writes and checks the request's grammar, if it needs one.

        `prompt` is the rendered chat.
        """
        tags = self._processor.reasoning_format if prompt else None
        tool_choice = source.tool_choice if isinstance(source, Chat) else None
        tool_format: ToolFormat = DEFAULT_FORMAT
        if isinstance(source, Chat) and tool_choice:
            tool_format = self._processor.tool_format(source)
        unconstrained = StructuredOutput(
            grammar=None,
            source=source,
            processor=self._processor,
            reasoning=_find_reasoning_state(source, prompt, tags),
            answer_prefix="",
            tool_format=tool_format,
        )
        if not needs_grammar(source.constraint, tool_choice):
            return unconstrained

        tool_formats = (tool_format, DEFAULT_FORMAT)
        request = GrammarRequest(
            constraint=source.constraint,
            tool_choice=tool_choice,
            reasoning=unconstrained.reasoning,
            # After "Assistant:" the model expects to begin with a space, so the grammar forces one.
            answer_prefix=" " if prompt.endswith(":") else "",
            tool_formats=tool_formats,
            reasoning_format=tags or THINK,
        )
        if sampling.ignore_eos:
            raise RequestError(
                f"cannot be used with {request.param}, which decides where the answer ends.",
                param="ignore_eos",
            )
        try:
            compiled = await self._pool.run(request.compile)
        except UnfinishedError:
            raise RequestError(
                "is too large, too slow or too deeply nested to compile. Simplify it.",
                param=request.param,
                code="invalid_grammar",
            ) from None
        grammar = compiled.result
        return replace(
            unconstrained,
            grammar=grammar.lark,
            answer_prefix=request.answer_prefix,
            tool_format=tool_formats[grammar.format_index],
            unenforced=grammar.unenforced,
            is_grammar_slow=compiled.num_tries > 1,
        )

    async def validate(self, schema: UnenforcedSchema, text: str) -> None:
        """Raises unless a finished answer, or a call's arguments, fit the whole of their schema."""
        try:
            checked = await self._pool.run(partial(schema.find_violation, text))
        except UnfinishedError:
            raise RequestError(
                "is too slow to check on the finished answer. Simplify its patterns.",
                param=schema.param,
                code="invalid_grammar",
            ) from None
        if checked.result:
            raise EngineError(
                f"The answer breaks {checked.result}, which cannot be enforced while decoding. "
                "Ask again, or spell that rule out in the prompt.",
                code="schema_violation",
            )


def _find_reasoning_state(
    source: Chat | RawPrompts, prompt: str, tags: ReasoningFormat | None
) -> ReasoningState:
    """Says whether the model may still reason after this prompt, or has already begun to."""
    if not tags:
        return "never"
    if isinstance(source, Chat) and source.ending == "open turn":
        said = "".join(part for part in source.messages[-1].parts if isinstance(part, str))
        return "begun" if said.rfind(tags.start) > said.rfind(tags.end) else "never"
    return tags.find_state(prompt)
