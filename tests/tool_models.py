"""Small tokenizers and templates with the call formats, and the quirks, of real models."""

import asyncio
import json
from types import SimpleNamespace

import transformers
from llguidance import LLMatcher

from foveal import Sampling
from foveal.config.checkpoint import Checkpoint
from foveal.config.families import NATIVE_TYPES
from foveal.engine.messages import Token
from foveal.grammar.pool import GrammarPool
from foveal.processors.base import Family
from foveal.processors.processor import Processor
from foveal.processors.vocabulary import guidance_vocabulary
from foveal.protocol.openai.messages import read_chat
from foveal.protocol.outputs import join
from foveal.service.output.detokenizer import IncrementalDetokenizer
from foveal.service.structured_output import StructuredOutputBuilder
from tests.tiny import make_tokenizer

TEXT = (
    "{% macro text(m) %}{{ m.content if m.content is string "
    "else m.content | map(attribute='text') | join }}{% endmacro %}"
)
TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"


def chatml(call):
    return (
        TEXT + TOOLS + "{% for m in messages %}<|im_start|>{{ m.role ~ '\n' ~ text(m) }}"
        "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
        + call
        + "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' }}"
    )


HERMES = chatml("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
XML = chatml(
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
# A tag that only the checkpoint's response template explains.
OTHER = chatml("<|act|>{{ c.function.name }}|{{ c.function.arguments | tojson }}<|done|>")
OTHER_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<|hm|>", "close": "<|so|>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|act\|>(?P<name>[^|]+)\|",
            "close": "<|done|>",
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
# A result is shown only after its call, inside the model's turn.
GEMMA = (
    TEXT + TOOLS + "{% macro show(v) %}"
    """{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is boolean %}{{ v | tojson }}"""
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}"
    "{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
    "{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}\n"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
    "{% endif %}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>{{ text(r) }}{% endfor %}{% endfor %}"
    "{{ text(m) }}{{ '<turn|>' if m.content }}{% endfor %}"
    "{{ '<|turn>assistant\n' if messages[-1].role != 'tool' }}"
)
# Ids have nine characters, speakers alternate, and only a last user's turn shows the system's.
MISTRAL = (
    TOOLS + "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "{% for m in messages %}"
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] %}"
    "{{ raise_exception('ids') if id is string and id | length != 9 }}{% endfor %}"
    "{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
    "{{ '' + m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    """{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}"""
    "{% endfor %}]</s>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id + ': ' + m.content }}"
    "{% elif m.role == 'assistant' %}{{ '' + m.content }}</s>{% endif %}{% endfor %}"
)
MISTRAL_ARGS = (
    TEXT + TOOLS + "{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ text(m) }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ text(m) }}"
    "{% else %}{{ text(m) }}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% endif %}{% endfor %}"
)
# One call to a message. With tools, the first message's content has to be a string.
LLAMA = (
    TEXT + TOOLS + "{% for m in messages %}<|header|>{{ m.role }}\n"
    "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls[1:] }}"
    """{"name": "{{ m.tool_calls[0].function.name }}", """
    """"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}"""
    "{% else %}{{ m.content if tools and loop.first else text(m) }}{% endif %}<|eot_id|>"
    "{% endfor %}{{ '<|header|>assistant\n' }}"
)
_GLM_TURN = "<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{% endfor %}<|assistant|>"
GLM = TOOLS + "{% for m in messages if m.role != 'tool' %}" + _GLM_TURN
GLM_CHAT = (  # The tools come in a message, and any role is printed.
    "{% for m in messages if m.tools %}Tools: {{ m.tools | tojson }}{% endfor %}"
    "{% for m in messages if m.content %}" + _GLM_TURN
)
GLM_VISION = "{% for m in messages if m.role not in ('tool', 'observation') %}" + _GLM_TURN + "\n\n"

_QWEN = ["<|im_end|>", "<|im_start|>"], ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_GEMMA = ["<turn|>", "<|turn>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
_MISTRAL = ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[THINK]", "[/THINK]"]
_GLM = ["<|observation|>", "<|user|>", "<|assistant|>", "<|system|>"]
# A model type, a template, the special tokens (EOS first), and the other added tokens.
KINDS = {
    "hermes": ("qwen3", HERMES, *_QWEN),
    "xml": ("qwen3_5", XML, *_QWEN),
    "xml, of another type": ("llama", XML, *_QWEN),
    "gemma": ("gemma4_text", GEMMA, _GEMMA, []),
    "mistral": ("mistral", MISTRAL, _MISTRAL, []),
    "ministral": ("mistral", MISTRAL_ARGS, [*_MISTRAL, "[ARGS]"], []),
    "llama": ("llama", LLAMA, ["<|eot_id|>", "<|header|>", "<|python_tag|>"], []),
    "glm": ("glm4", GLM, _GLM, []),
    "glm chat": ("glm", GLM_CHAT, _GLM, []),
    "glm vision": ("glm4v", GLM_VISION, _GLM, ["<think>", "</think>", "<answer>", "</answer>"]),
    "other": ("llama", OTHER, [*_QWEN[0], "<|act|>", "<|done|>", "<|hm|>", "<|so|>"], []),
}


class WeightlessFamily(Family):
    spec = NATIVE_TYPES["llama"]

    def __init__(self, folder, model_type, tokenizer):
        self.checkpoint, self.tokenizer = Checkpoint("test", folder), tokenizer
        self.hf_config = transformers.LlamaConfig(eos_token_id=tokenizer.eos_token_id)
        self.hf_config.model_type = model_type
        self.model_config = SimpleNamespace(vocab_size=len(tokenizer))


def make_tool_tokenizer(kind):
    _, template, special, added = KINDS[kind]
    tokenizer = make_tokenizer(special, eos_token=special[0], chat_template=template)
    tokenizer.add_tokens(added)
    if kind == "other":
        tokenizer.response_template = OTHER_RESPONSE
    return tokenizer


class ScriptedModel:
    """Takes requests through the service's own steps, with a given text as the model's answer."""

    def __init__(self, family, original):
        self.processor, self.original = Processor(family), original
        self._grammars = GrammarPool()
        self._builder = StructuredOutputBuilder(self.processor, self._grammars)
        self._vocabulary = guidance_vocabulary(self.processor)

    @classmethod
    def of(cls, kind, folder):
        family = WeightlessFamily(folder, KINDS[kind][0], make_tool_tokenizer(kind))
        return cls(family, make_tool_tokenizer(kind))

    def close(self):
        self._grammars.close()

    def prompt(self, messages, **fields):
        text = self.processor.render(read_chat({"messages": messages} | fields))
        return self.processor.tokenizer.unescape(text)

    def prompt_ids(self, messages, **fields):
        text = self.processor.render(read_chat({"messages": messages} | fields))
        return self.processor.encode(text, add_special_tokens=False)

    def reference_ids(self, messages, **fields):
        return self.original.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **fields
        )

    def answer(self, text, messages, **fields):
        """Returns what the caller gets, or None if the request's grammar forbids the text."""
        output = self._structured_output(messages, fields)
        ids = self._vocabulary.tokenize_bytes(text.encode()) if output.grammar else None
        if output.grammar:
            matcher = LLMatcher(self._vocabulary, output.grammar, log_level=0)
            assert not matcher.is_error(), matcher.get_error()
            is_allowed = (matcher.compute_logit_bias()[i] and matcher.consume_token(i) for i in ids)
            if not (all(is_allowed) and matcher.is_accepting()):
                return None
        return self._read(ids or self.processor.tokenizer.encode(text), output)

    def sample(self, rng, count, messages, **fields):
        """Yields answers whose tokens are drawn at random from those that the grammar allows."""
        output, ends = self._structured_output(messages, fields), self.processor.eos_token_ids
        start = LLMatcher(self._vocabulary, output.grammar, log_level=0)
        spell = self.processor.tokenizer.token_bytes
        for _ in range(count):
            matcher, ids = start.deep_copy(), []
            while not (allowed := _allowed(matcher)) or not ends.intersection(allowed):
                assert not matcher.is_error(), matcher.get_error()
                assert len(ids) < 2000, b"".join(map(spell, ids))
                ids.append(rng.choice(allowed))
                matcher.consume_token(ids[-1])
            yield self._read(ids, output)

    def _structured_output(self, messages, fields):
        chat = read_chat({"messages": messages} | fields)
        return asyncio.run(self._builder.build(chat, self.processor.render(chat), Sampling()))

    def _read(self, ids, output):
        tokenizer, end = self.processor.tokenizer, min(self.processor.eos_token_ids)
        reader, pieces = IncrementalDetokenizer(0, tokenizer, Sampling(), output.new_parsers()), []
        for token_id, reason in [*((i, None) for i in ids), (end, "stop")]:
            if not (pieces and pieces[-1].finish_reason):
                pieces.append(reader.add(Token(token_id), reason))
        return join(pieces)[0]


def _allowed(matcher):
    return [i for i, is_on in enumerate(matcher.compute_logit_bias()) if is_on]


def calls_of(piece):
    return [(call.name, json.loads(call.arguments)) for call in piece.tool_calls]
