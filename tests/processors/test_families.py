"""What each family makes of detail, token caps, slivers, typed markers and missing templates."""

import re
import shutil

import numpy as np
import pytest
import transformers

from foveal import RequestError, Settings
from foveal.service.input_processor import load_processor
from tests import zoo
from tests.engines import Run, make_prompts
from tests.helpers import ask, copy_with, image, picture, say

DETAILS = ("low", "high")


def cost(prompt):
    return sum(len(slots) for slots in prompt.mm_positions)


def assert_answered(case, prompts):
    """The engine checks the encoder's count of embeddings against the placeholders."""
    run = Run(case.engine(), prompts, max_tokens=1)
    assert [outputs[-1].error for outputs in run.outputs] == [None] * len(prompts)


def test_low_detail_is_one_tile(seeing):
    low, high = make_prompts(
        seeing.processor, *(ask(image(picture(1, (200, 150)), d)) for d in ("low", "high"))
    )
    assert low.num_encoder_tiles == 1
    assert cost(low) < cost(high) or high.num_encoder_tiles == 1
    assert_answered(seeing, [low])


def test_qwens_low_detail_is_256_tokens(cases):
    family = load_processor(Settings(model=cases("qwen2_vl").folder)).vision
    family.processor.image_processor.size.longest_edge = 10**6
    pixels = np.array(picture(1, (400, 400)))
    assert [family.prepare(pixels, d, None).num_embeddings for d in ("low", "high")] == [256, 2500]


@pytest.mark.parametrize("size", [(200, 150), (9, 700), (1, 1)], ids=str)
def test_a_token_cap_is_met_by_shrinking(seeing, size):
    chat, least = ask(image(picture(1, size))), seeing.processor.vision.min_tokens
    (whole,) = make_prompts(seeing.processor, chat)
    caps = sorted({least, least + 1, 3 * least, max(least, cost(whole) - 1), cost(whole)})
    prompts = [make_prompts(seeing.processor, chat, max_image_tokens=cap)[0] for cap in caps]
    for cap, prompt in zip(caps, prompts, strict=True):
        assert cost(prompt) <= cap
        if cap >= cost(whole):
            assert [tile.key for tile in prompt.tiles] == [tile.key for tile in whole.tiles]
    assert_answered(seeing, prompts)


@pytest.mark.parametrize("detail", ["low", "high"])
def test_an_images_size_is_that_of_its_tiles(seeing, detail):
    (prompt,) = make_prompts(seeing.processor, ask(image(picture(1, (200, 100)), detail)))
    (seen,) = prompt.images
    height, width = seen.size
    areas = [one.num_pixels for tile in seen.tiles for one in tile.parts or [tile]]
    if len(areas) == 1:
        assert height * width == areas[0]
        assert width >= height
    else:  # One of them is the overview, and some families pad the rest.
        assert sum(areas[1:]) / 2 <= height * width <= sum(areas[1:])
        assert width > height


def test_qwens_size_is_the_one_that_its_boxes_are_in(cases):
    case = cases("qwen2_5_vl")
    chat = ask(image(picture(1, (203, 99))))
    (prompt,) = make_prompts(case.processor, chat)
    grid = case.reference.inputs(chat)["image_grid_thw"][0, 1:]
    patch_size = case.reference.processor.image_processor.patch_size
    assert list(prompt.images[0].size) == (grid * patch_size).tolist()


def test_a_sliver_is_answered(seeing):
    slivers = [image(picture(1, size), d) for size in [(1, 90_000), (9000, 2)] for d in DETAILS]
    assert_answered(seeing, make_prompts(seeing.processor, *map(ask, slivers)))


def test_typed_markers_are_text(seeing):
    tokenizer = seeing.processor.family.tokenizer
    markers = [t.content for t in tokenizer.added_tokens_decoder.values() if t.content != "<bbox>"]
    typed, plain = make_prompts(
        seeing.processor, *(ask(image(picture()), text) for text in (" ".join(markers), "x"))
    )
    ids = set(tokenizer.convert_tokens_to_ids(markers))
    assert [i for i in typed.token_ids if i in ids] == [i for i in plain.token_ids if i in ids]


def test_a_checkpoint_without_a_template_gets_its_familys(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    processor = load_processor(Settings(model=folder))
    photos = [image(picture())] if processor.vision else []
    chat = [say("system", "One"), *ask(*photos, "Two"), say("assistant", "Three"), *ask("Four")]
    (prompt,) = make_prompts(processor, chat)
    text = processor.family.tokenizer.decode(prompt.token_ids)
    assert re.search("One.*Two.*Three.*Four", text, re.DOTALL)
    assert len(prompt.images) == len(photos)


def test_a_template_for_strings_gets_an_images_wrappers_too(cases):
    case = cases("qwen2_vl")
    source = "{% for m in messages %}{{ '' + m.content }}{% endfor %}"
    processor = load_processor(Settings(model=case.folder, chat_template=source))
    (prompt,) = make_prompts(processor, ask(image(picture())))
    text = processor.family.tokenizer.decode(prompt.token_ids)
    assert re.fullmatch(r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>", text)


@pytest.mark.parametrize("name", zoo.TEXT_OPTIONS)
def test_a_text_model_says_that_it_takes_no_images(cases, name):
    with pytest.raises(RequestError, match="takes no images") as refusal:
        make_prompts(cases(name).processor, ask("See:", image("https://never.fetched.test/a.png")))
    assert refusal.value.param == "messages[0].content[1].image_url"


def test_a_changed_corner_of_a_stitched_image_costs_two_tiles(cases):
    case, before = cases("llava_onevision"), picture(1, (96, 96))
    after = before.copy()
    after.paste("red", (80, 80, 90, 90))
    chats = [ask(image(photo), "What?") for photo in (before, after)]
    first, second = make_prompts(case.processor, *chats)
    engine = case.engine()
    progress = [output.num_tiles_done for output in Run(engine, [first], max_tokens=1).outputs[0]]
    assert progress == list(range(1, 11))
    run = Run(engine, [second])
    assert (run.stats.encoder_queries, run.stats.encoder_hits) == (10, 8)
    case.reference.check(run.tokens[0], case.reference.inputs(chats[1]))


def test_added_tokens_are_spelled_as_the_tokenizer_decodes_them(cases, tmp_path):
    """Gemma has runs of spaces among them, and its small models one past their last embedding."""
    folder = shutil.copytree(cases("gemma3").folder, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["\N{LOWER ONE EIGHTH BLOCK}" * 4, "<beyond>"])
    tokenizer.save_pretrained(folder)
    processor = load_processor(Settings(model=folder))
    assert processor.tokenizer.token_bytes(processor.vocab_size) == b"    "
    (prompt,) = make_prompts(processor, ask("Say <beyond>."))
    assert "<beyond>" in tokenizer.decode(prompt.token_ids)
    assert max(prompt.token_ids) < processor.vocab_size


def test_the_end_of_a_turn_stops_an_answer_whatever_the_generation_config_says(cases, tmp_path):
    case = cases("qwen3")
    folder = copy_with(case.folder, tmp_path / "model", "generation_config.json", eos_token_id=5)
    turn_end = case.processor.family.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert load_processor(Settings(model=folder)).eos_token_ids == {5, turn_end}
