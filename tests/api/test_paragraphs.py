"""Separate texts stay apart. They are one part, as a template may trim each and add nothing."""

from foveal.api.anthropic.requests import read_chat
from foveal.api.openai.conversations import resolve
from foveal.api.openai.responses import read_with_echo
from tests.helpers import ask, say


def text(words, kind="text"):
    return {"type": kind, "text": words}


def document(source, **fields):
    return {"type": "document", "source": source, **fields}


def test_a_documents_title_and_body_and_the_next_text_are_apart():
    plain = document({"type": "text", "data": "Total 12"}, title="Bill 7", context="Paid")
    blocks = document({"type": "content", "content": [text("3"), text("4")]})
    (message,) = read_chat({"messages": ask("Read", plain, blocks, "5 more?")}).messages
    assert message.parts == ("Read\n\nBill 7\nPaid\nTotal 12\n\n3\n\n4\n\n5 more?",)


def test_system_blocks_thoughts_and_a_results_blocks_are_apart():
    thoughts = [{"type": "thinking", "thinking": words} for words in ("1", "2")]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("3"), text("4")]}
    turns = [say("assistant", *thoughts), *ask(result | {"is_error": True})]
    system, assistant, tool = read_chat(
        {"system": [text("a"), text("b")], "messages": turns}
    ).messages
    assert system.parts == ("a\n\nb",)
    assert assistant.extras["reasoning_content"] == "1\n\n2"
    assert tool.parts == ("Error: 3\n\n4",)


def test_a_sentence_that_citations_have_split_is_left_whole():
    cited = text("green") | {"citations": [{"type": "char_location"}]}
    chat = read_chat({"messages": [say("assistant", "It is ", cited, "."), *ask("Why?")]})
    assert "".join(chat.messages[0].parts) == "It is green."


def test_a_responses_summaries_and_outputs_are_apart_and_none_is_lost():
    items = [
        {"type": "reasoning", "summary": [text("1", "summary_text"), text("2", "summary_text")]},
        {"type": "reasoning", "summary": [text("3", "summary_text")]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [text("4", "input_text"), text("5", "input_text")],
        },
    ]
    assistant, tool = resolve(read_with_echo({"input": items}).request.source.messages, {})
    assert assistant.extras["reasoning_content"] == "1\n\n2\n\n3"
    assert [call.name for call in assistant.tool_calls] == ["f"]
    assert tool.parts == ("4\n\n5",)
