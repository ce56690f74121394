"""Command lines that were written for `vllm serve`."""

import json
import shlex
import ssl

import anthropic
import httpx
import pytest
import trustme

from tests.api.anthropic.test_messages import client_for
from tests.helpers import ask, image, picture, wait_until
from tests.servers import Server, run_foveal

HELLO = ask("Hello.")
THINKS = (
    "{{ reasoning_effort }}{{ mood }}{% for m in messages %}{{ m.reasoning }}|"
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "{% endfor %}<think>{{ '</think>' if enable_thinking is false }}"
)


def dry_run(line):
    return run_foveal("serve", "some/model", *shlex.split(line), "--dry-run", text=True)


def test_vllms_spellings_become_settings():
    done = dry_run(
        "--dtype half --max_model_len 4k -tp 2 -dp 3 --api-key one two --served-model-name a b "
        """--limit-mm-per-prompt.image 2 --hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c=2 """
        "--mm-processor-cache-gb 0.5 --no-enable-prefix-caching --trust-remote-code "
        "--async-scheduling --speculative-config.method mtp"
    )
    *lines, note = done.stdout.splitlines()
    assert {
        '--dtype "float16"',
        "--max-model-len 4000",
        "--tensor-parallel-size 2",
        "--data-parallel-size 3",
        "--api-key (2 hidden)",
        '--served-model-name ["a", "b"]',
        "--limit-mm-per-prompt 2",
        '--hf-overrides {"a": {"b": 1, "c": 2}}',
        f"--image-cache-bytes {2**29}",
        "--enable-prefix-caching false",
        '--speculative-config {"method": "mtp"}',
    } <= set(lines)
    assert note.endswith("here: --async-scheduling, --trust-remote-code")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--warp-drive", "unrecognized arguments: --warp-drive"),
        ("-pp 2", "use --tensor-parallel-size"),
        ("--reasoning-parser other", "qwen3"),
        ("--hf-overrides [", "--hf-overrides"),
        ("--mm-processor-kwargs.crop true", "crop"),
        ("--ssl-keyfile pyproject.toml", "--ssl-certfile"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start(line, words):
    done = dry_run(line)
    assert done.returncode
    assert words in done.stderr


@pytest.fixture(scope="module")
def thinker(tiny_model):
    flags = shlex.split(
        "--served-model-name a b --api-key one two --log-format json --language-model-only "
        "--reasoning-parser qwen3 --default-chat-template-kwargs.mood calm --async-scheduling "
        "--default-chat-template-kwargs.reasoning_effort high "
        "--no-enable-prefix-caching --override-generation-config.max_new_tokens 60 "
        "--hf-overrides.text_config.max_position_embeddings 999"
    )
    with Server(tiny_model, *flags, "--chat-template", THINKS, api_key="two") as server:
        yield server


def test_the_flags_take_effect(thinker):
    assert [(m.id, m.max_model_len) for m in thinker.client.models.list()] == [
        ("a", 999),
        ("b", 999),
    ]
    assert thinker.refusal(ask(image(picture())))["code"] == "too_many_images"
    for _ in range(2):
        reply = thinker.post(ask("Hello. " * 20), model="b", max_tokens=99).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert reply["usage"]["completion_tokens"] == 60


def test_the_log_is_json_and_lists_the_idle_flags(thinker):
    thinker.say(HELLO)
    wait_until(lambda: "completion=12" in thinker.log)
    entries = [json.loads(line) for line in thinker.log.splitlines()]
    assert entries[0]["message"].endswith("no effect here: --async-scheduling")
    assert any(entry.get("completion") == 12 for entry in entries)


def test_the_template_gets_defaults_past_reasoning_and_the_effort(thinker):
    def prompt(messages=HELLO, **fields):
        return thinker.http.post("/tokenize", json={"messages": messages} | fields).json()["prompt"]

    assert prompt().endswith("calm|Hello.<think>")
    assert prompt(chat_template_kwargs={"mood": "glad"}).endswith("glad|Hello.<think>")
    assert "highcalm" in prompt()
    assert "lowcalm" in prompt(reasoning_effort="low")
    assert prompt(reasoning_effort="none").endswith("<think></think>")
    past = {"role": "assistant", "content": "Hi.", "reasoning": "Hm."}
    assert "Hm.|Hi." in prompt([*HELLO, past, *HELLO])


def test_thinking_ends_at_its_budget_and_can_be_left_out(thinker):
    fields = {"logit_bias": {"55": 100}, "max_tokens": 30, "thinking_token_budget": 5}
    message = thinker.chat(HELLO, **fields).choices[0].message
    letter = message.content[0]
    assert message.reasoning == message.reasoning_content == letter * 5
    quiet = thinker.post(HELLO, include_reasoning=False, **fields).json()["choices"][0]["message"]
    assert (quiet["content"], quiet.get("reasoning")) == (message.content, None)


def test_anthropics_client_gets_thinking_and_needs_the_key(thinker):
    asked = {"model": "a", "max_tokens": 30, "messages": HELLO}
    thinking = {"type": "enabled", "budget_tokens": 5}
    with client_for(thinker, "one") as client:
        assert [part.type for part in client.messages.create(**asked).content] == ["text"]
        with client.messages.stream(**asked, thinking=thinking) as stream:
            kinds = [part.type for part in stream.get_final_message().content]
        assert kinds == ["thinking", "text"]
    with client_for(thinker, "three") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(**asked)


def test_https_is_served_with_the_certificate(tiny_model, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(chain := tmp_path / "chain.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    with Server(tiny_model, "--ssl-certfile", chain, "--ssl-keyfile", key, tls=trust) as server:
        assert server.url.startswith("https://")
        assert len(list(server.chat(HELLO, stream=True))) > 2
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http"), trust_env=False)
        assert server.is_healthy()
    done = run_foveal("serve", tiny_model, "--ssl-certfile", chain, "--port", 0, text=True)
    assert done.returncode == 1
    assert "--ssl-keyfile" in done.stderr
