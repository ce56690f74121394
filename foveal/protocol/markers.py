"""The tags that separate a model's reasoning and tool calls from its answer."""

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"

# Some tokenizers make these special tokens. They are treated as text regardless.
SPELLINGS = frozenset(tag.encode() for tag in (THINK_START, THINK_END, CALL_START, CALL_END))
