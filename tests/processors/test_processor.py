import copy
import shutil

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from foveal import ConfigError, RequestError, Settings
from foveal.processors.tokenizer import Tokenizer
from foveal.protocol.openai.messages import read_chat
from foveal.service.input_processor import load_processor
from tests.engines import make_prompts
from tests.helpers import ask, copy_with, image, picture, say

MARKERS = ["<image>", "<fake_token_around_image>", "<row_1_col_2>", "<global-img>"]
MARKERS += ["<end_of_utterance>", "<|im_start|>", "<pad>"]


@pytest.fixture(scope="module")
def original(tiny_model):
    return transformers.AutoProcessor.from_pretrained(tiny_model)


def tokens_of(processor, messages, **fields):
    return processor.tokenizer.encode(processor.render(read_chat({"messages": messages} | fields)))


@pytest.mark.parametrize("detail", ["low", "high", "auto"])
@pytest.mark.parametrize("size", [(90, 60), (1, 1), (3, 3), (499, 1), (2, 900), (33, 31)], ids=str)
def test_tiles_are_exactly_the_processors(processor, original, size, detail):
    prepared = processor.family.prepare(np.array(picture(size=size)), detail, None)
    expected = original(
        text="<image>", images=[picture(size=size)], do_image_splitting=detail != "low"
    )
    assert processor.tokenizer.encode(prepared.text) == list(expected["input_ids"][0])
    pixels = [(t.inputs["pixels"] - t.inputs["mean"]) / t.inputs["std"] for t in prepared.tiles]
    assert np.array_equal(pixels, expected["pixel_values"][0])


@pytest.mark.parametrize(
    ("cap", "cost"), [(4, 4), (19, 4), (20, 20), (39, 20), (40, 40), (999, 40)]
)
def test_a_token_cap_takes_the_largest_grid_that_fits(processor, cap, cost):
    assert (
        processor.family.prepare(np.array(picture(size=(99, 99))), "auto", cap).num_embeddings
        == cost
    )


def test_a_cap_below_one_tile_is_refused(processor, tiny_model):
    with pytest.raises(RequestError, match="at least 4 tokens"):
        make_prompts(processor, ask(image(picture())), max_image_tokens=3)
    with pytest.raises(ConfigError, match="--max-image-tokens 4"):
        load_processor(Settings(model=tiny_model, max_image_tokens=3))


def test_placeholders_are_checked_against_embeddings(tiny_model, tmp_path):
    folder = copy_with(tiny_model, tmp_path / "model", "processor_config.json", image_seq_len=5)
    with pytest.raises(RequestError, match=r"5 placeholders .* 4 embeddings") as caught:
        make_prompts(load_processor(Settings(model=folder)), ask(image(picture(), "low")))
    assert caught.value.code == "image_placeholder_mismatch"


def everywhere(*text):
    whole = "".join(text)
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in whole)
    call = {"function": {"name": whole, "arguments": f'{{"{escaped}": "{escaped}"}}'}}
    messages = [say(role, *text) for role in ("system", "user", "assistant", "tool")]
    messages[2]["tool_calls"] = [call]
    tool = {"function": {"name": "f", "description": whole, "parameters": {whole: [whole]}}}
    return {"messages": messages, "tools": [tool]}


@pytest.mark.parametrize("marker", MARKERS)
def test_a_typed_marker_is_text_in_every_place(processor, original, marker):
    def special(ids):
        return [i for i in ids if i in processor.tokenizer.special_ids]

    usual = special(tokens_of(processor, **everywhere("x")))
    for text in ([marker], [marker[:3], marker[3:]], list(marker)):
        assert special(tokens_of(processor, **everywhere(*text))) == usual
    assert original.decode(tokens_of(processor, **everywhere(marker))).count(marker) >= 10


def test_a_marker_split_across_parts_is_text_where_parts_are_joined(tiny_model):
    joining = (
        "{% for m in messages %}{% for p in m.content %}"
        "{{ p.text | trim or '<image>' }}{% endfor %}{% endfor %}"
    )
    processor = load_processor(Settings(model=tiny_model, chat_template=joining))
    whole = tokens_of(processor, ask("<image>"))
    assert len(whole) > 1
    assert (
        tokens_of(processor, ask("<ima ", " ge>")) == tokens_of(processor, ask(*"<image>")) == whole
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*MARKERS, *"<> a\n\ufdd0\ufdd1\ufdd2"]) | st.text(max_size=3)))
def test_escaped_text_gets_the_tokens_of_ordinary_characters(processor, original, words):
    text = "".join(words)
    ids = processor.tokenizer.encode(processor.tokenizer.escape(text))
    assert ids == original.tokenizer.encode(text, split_special_tokens=True)
    assert b"".join(map(processor.tokenizer.token_bytes, ids)).decode() == text


def test_a_task_token_stays_a_token(processor, original):
    assert original.tokenizer.convert_tokens_to_ids("<bbox>") in tokens_of(
        processor, ask("a <bbox>")
    )


def test_half_an_emoji_is_replaced(processor):
    assert tokens_of(processor, ask("a\ud83c")) == tokens_of(processor, ask("a\ufffd"))


def test_a_checkpoint_without_a_template_gets_its_familys(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    text = load_processor(Settings(model=folder)).render(read_chat({"messages": ask("Hi")}))
    assert text == "<|im_start|>User: Hi<end_of_utterance>\nAssistant:"


def test_a_byte_level_decoder_is_found_inside_a_sequence(original):
    backend = copy.deepcopy(original.tokenizer.backend_tokenizer)
    backend.decoder = decoders.Sequence([decoders.ByteLevel()])
    tokenizer = Tokenizer(backend, ())
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a é"))).decode() == "a é"
