"""The ways in which models mark their reasoning and their tool calls apart from an answer."""

import json
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    gap: str = ""  # what the model writes between `end` and its answer
    answer_start: str = ""  # the tags around the answer, if it has its own
    answer_end: str = ""


THINK = ReasoningFormat("<think>", "</think>", gap="\n\n")
THINK_AND_ANSWER = ReasoningFormat("<think>", "</think>", "", "<answer>", "</answer>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class CallFormat:
    """An answer's calls are `start`, `opening`, the calls with `separator` between, and `closing`.

    Each call is its `head`, its arguments and `tail`.
    """

    start: str  # the marker that ends the answer's text
    opening: str
    before_name: str
    after_name: str
    tail: str
    separator: str | None  # None if an answer has one call at most
    closing: str = ""
    syntax: Literal["json", "xml", "gemma"] = "json"  # of the arguments
    end: str = ""  # the marker after each call, if text may follow it
    is_start_implied: bool = False  # `start` is left out if no text comes before it
    has_id: bool = False  # the model may write an id after the arguments

    @property
    def quotes_name(self) -> bool:
        return self.before_name.startswith("{")

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, GEMMA_QUOTE if self.syntax == "gemma" else "")

    def head(self, name: str) -> str:
        spelled = json.dumps(name, ensure_ascii=False) if self.quotes_name else name
        return self.before_name + spelled + self.after_name

    def bare_starts(self, names: list[str]) -> list[str]:
        """Returns the beginnings that make an answer a call although it has no `start`."""
        if not self.is_start_implied:
            return []
        return ["{"] if self.quotes_name else [n + end for n in names for end in ("\n", " \n")]


GEMMA_QUOTE = '<|"|>'

HERMES = CallFormat(
    start="<tool_call>",
    opening="\n",
    before_name='{"name": ',
    after_name=', "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
    end="</tool_call>",
)
QWEN_XML = replace(
    HERMES,
    before_name="<function=",
    after_name=">\n",
    tail="</function>\n</tool_call>",
    syntax="xml",
)
GEMMA = CallFormat(
    start="<|tool_call>",
    opening="",
    before_name="call:",
    after_name="",
    tail="<tool_call|>",
    separator="<|tool_call>",
    syntax="gemma",
    end="<tool_call|>",
)
MISTRAL = CallFormat(
    start="[TOOL_CALLS]",
    opening="[",
    before_name='{"name": ',
    after_name=', "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
    has_id=True,
)
MISTRAL_SENTENCEPIECE = replace(MISTRAL, opening=" [")
LLAMA = CallFormat(
    start="<|python_tag|>",
    opening="",
    before_name='{"name": ',
    after_name=', "parameters": ',
    tail="}",
    separator=None,
    is_start_implied=True,
)
GLM = CallFormat(
    start="<|assistant|>",
    opening="",
    before_name="",
    after_name="\n",
    tail="",
    separator="<|assistant|>",
    is_start_implied=True,
)

# By the names that `--reasoning-parser` and `--tool-call-parser` lead to.
REASONING_FORMATS = {
    "think": THINK,
    "gemma": ReasoningFormat("<|channel>thought", "<channel|>"),
    "mistral": MISTRAL_THINK,
}
CALL_FORMATS = {
    "hermes": (HERMES,),
    "xml": (QWEN_XML,),
    "gemma": (GEMMA,),
    "mistral": (MISTRAL, MISTRAL_SENTENCEPIECE),
    "llama": (LLAMA,),
}
