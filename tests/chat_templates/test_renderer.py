import pytest

from foveal import ConfigError, RequestError
from foveal.chat_templates.probe import probe
from foveal.chat_templates.renderer import Renderer
from foveal.chat_templates.template import Template, find_source
from foveal.protocol.openai.messages import read_chat
from tests.helpers import ask, image, say

IMAGE = image(b"")
PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
TEXTS = "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}"
IMAGES = "{% for p in m.content | selectattr('type', 'eq', 'image') %}<image>{% endfor %}"


def each(body, before=""):
    return before + "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


TEMPLATES = {
    "lists only": each(PARTS),
    "strings only": each("{{ '' + m.content }}"),
    "prints whatever it gets": each("{{ m.content }}"),
    # It drops string content without a word, and raises on a first system message as a list.
    "a string first, then lists": each(
        IMAGES + TEXTS,
        "{% if messages[0].role == 'system' %}{{ '' + messages[0].content }}{% endif %}",
    ),
    "no system or tool role": each(
        "{% if m.role in ('user', 'assistant') %}" + PARTS + "{% endif %}"
    ),
    "images for users only": each("{% if m.role == 'user' %}" + IMAGES + "{% endif %}" + TEXTS),
    "roles must alternate": each(
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
        + PARTS
    ),
    "one part, but for users": each(
        "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ '' + m.content[0].text }}{% endif %}"
    ),
    "bundled": find_source(None, None, "idefics3"),
}
CALL = {"id": "c1", "type": "function", "function": {"name": "Eight", "arguments": '{"x": "Nine"}'}}
TOOLS = [{"type": "function", "function": {"name": "click", "description": "Zero"}}]
EVERYTHING = [
    {"role": "system", "content": "One"},
    say("developer", "Two", IMAGE),
    {"role": "user", "content": "Three"},
    say("user", "Four", IMAGE, "Five"),
    {"role": "assistant", "content": None},
    {"role": "system", "content": "Six"},
    {"role": "assistant", "content": "Seven", "tool_calls": [CALL]},
    say("tool", "Ten", IMAGE) | {"tool_call_id": "c1"},
    {"role": "user", "content": "Eleven"},
]


def render(source, messages, **fields):
    renderer = Renderer(probe(Template(source, {"bos_token": "<s>"}, "<image>")))
    return renderer.render(read_chat({"messages": messages} | fields))


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_or_image_vanishes(name):
    prompt = render(TEMPLATES[name], EVERYTHING, tools=TOOLS)
    words = ["Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine", "Ten"]
    places = [prompt.index(word) for word in [*words, "Eleven"]]
    assert places == sorted(places)
    assert prompt.count("<image>") == 3
    assert "'type'" not in prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lists only", "[system]S[user]A<image>B"),
        ("strings only", "[system]S[user]A\n<image>\nB"),
        ("a string first, then lists", "S[system][user]<image>AB"),
        ("roles must alternate", "[user]S\n\nA<image>B"),
        (
            "bundled",
            "<s>System: S<end_of_utterance>\nUser: A<image>B<end_of_utterance>\nAssistant:",
        ),
    ],
)
def test_the_exact_prompt(name, expected):
    assert render(TEMPLATES[name], [say("system", "S"), *ask("A", IMAGE, "B")]) == expected


def test_a_template_that_knows_tools_gets_them_as_they_are():
    calls = (
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    )
    source = each(PARTS + calls, "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}")
    chat = [*ask("A"), {"role": "assistant", "tool_calls": [CALL]}]
    assert render(source, chat, tools=TOOLS) == (
        "click;[user]A[assistant]"
        '<tool_call>{"name": "Eight", "arguments": {"x": "Nine"}}</tool_call>'
    )
    unreadable = render(source.replace("<tool_call>", "CALL "), chat, tools=TOOLS)
    assert unreadable.startswith("[system]You can call these functions:")
    assert "CALL" not in unreadable
    assert unreadable.count("<tool_call>") == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (each(""), "user's text"),
        (each(TEXTS), "an image"),
        ("{% for %}", "TemplateSyntaxError"),
        (each(PARTS, "{{ ''.__class__.__mro__ }}"), "SecurityError"),
    ],
)
def test_a_useless_template_fails_at_start_up(source, cause):
    with pytest.raises(ConfigError, match=cause):
        render(source, ask("A"))


def test_a_template_that_loses_a_second_image_refuses_only_those_requests():
    source = each(
        "{% if m.content | selectattr('type', 'eq', 'image') | list %}<image>{% endif %}" + TEXTS
    )
    assert render(source, ask(IMAGE, "A")) == "[user]<image>A"
    with pytest.raises(RequestError, match=r"1 image placeholder.* 2 image") as caught:
        render(source, ask(IMAGE, IMAGE, "A"))
    assert caught.value.code == "image_placeholder_mismatch"


def test_text_that_a_template_drops_is_refused_even_if_it_stands_elsewhere():
    source = each(PARTS).replace("in messages", "in messages[-4:]")
    with pytest.raises(RequestError) as caught:
        render(source, [say("user", "Again."), say("assistant", "Yes.")] * 2 + ask("Again."))
    assert caught.value.param == "messages[0]"


def test_template_kwargs_reach_the_template():
    source = each(PARTS, "{{ mood }}")
    assert render(source, ask("A"), chat_template_kwargs={"mood": "calm"}) == "calm[user]A"
    with pytest.raises(RequestError, match="'messages'"):
        render(source, ask("A"), chat_template_kwargs={"messages": []})


def test_a_role_that_is_read_from_its_first_part_alone_keeps_its_role():
    chat = [say("system", "One", "Two"), *ask("Three"), say("assistant", "Four"), *ask("Five")]
    prompt = render(TEMPLATES["one part, but for users"], chat)
    assert prompt == "[system]One\nTwo[user]Three[assistant]Four[user]Five"


def test_joined_turns_stay_apart_when_each_part_is_trimmed():
    source = TEMPLATES["roles must alternate"].replace("p.text", "p.text | trim")
    assert render(source, [*ask("One"), *ask("Two")]) == "[user]One\n\nTwo"


def knowing(*levels):
    """A template that prints its effort, and raises for any but these levels."""
    effort = "{% if reasoning_effort is defined %}{{ reasoning_effort }}"
    check = f"{{{{ raise_exception('effort') if reasoning_effort not in {list(levels)} }}}}"
    return each(PARTS, effort + check + "{% endif %}")


@pytest.mark.parametrize(
    ("levels", "asked", "shown"),
    [
        (("low", "medium", "xhigh"), "medium", "medium"),
        (("low", "medium", "xhigh"), "minimal", "low"),
        (("low", "medium", "xhigh"), "high", "xhigh"),
        (("low", "medium", "xhigh"), "max", "xhigh"),
        (("low", "medium", "xhigh"), "none", ""),
        (("none", "high"), "none", "none"),
        (("none", "high"), "minimal", "high"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(levels, asked, shown):
    assert render(knowing(*levels), ask("A"), reasoning_effort=asked) == f"{shown}[user]A"


def test_an_effort_is_refused_if_the_template_knows_no_level():
    with pytest.raises(RequestError, match="effort") as caught:
        render(knowing("deep"), ask("A"), reasoning_effort="low")
    assert caught.value.code == "chat_template_error"
    kwargs = {"reasoning_effort": "deep"}
    prompt = render(knowing("deep"), ask("A"), reasoning_effort="low", chat_template_kwargs=kwargs)
    assert prompt == "deep[user]A"
