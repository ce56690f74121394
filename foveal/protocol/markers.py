"""The text that sets a model's thinking and its tool calls apart from its answer."""

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"

# Some tokenizers make these special tokens, and they are read as text all the same.
SPELLINGS = frozenset(tag.encode() for tag in (THINK_START, THINK_END, CALL_START, CALL_END))
