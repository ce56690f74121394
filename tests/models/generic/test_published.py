"""Some types are published with other files than transformers would save for them."""

import json
import shutil

import pytest
import transformers

from foveal import Settings
from foveal.protocol.chat import Chat, Message
from foveal.service.input_processor import load_processor
from tests.engines import make_engine
from tests.helpers import picture
from tests.models.generic.compare import make_prompt


@pytest.fixture
def copied(shrunk, tmp_path):
    return lambda name: shutil.copytree(shrunk(name), tmp_path / name)


def change(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def token_ids(processor, text):
    return tuple(processor(text=[text], images=[picture()], return_tensors="pt").input_ids[0])


def test_video_llava_gets_the_prompt_of_its_documentation(copied):
    folder = copied("video_llava")
    (folder / "chat_template.jinja").unlink()
    processor = load_processor(Settings(model=folder))
    text, prompt = make_prompt(processor, (picture(), "Why?"))
    assert text == f"USER: {processor.vision.placeholder}\nWhy? ASSISTANT:"
    assert prompt.token_ids == token_ids(transformers.AutoProcessor.from_pretrained(folder), text)


def test_janus_starts_with_the_system_prompt_that_its_processor_adds(copied):
    folder = copied("janus")
    change(folder / "processor_config.json", use_default_system_prompt=True)
    processor = load_processor(Settings(model=folder))
    assert processor.family.make_sample(None)

    reference = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": "Why?"}]
    text = reference.apply_chat_template([{"role": "user", "content": content}])
    _, prompt = make_prompt(processor, (picture(), "Why?"))
    assert prompt.token_ids == token_ids(reference, text)


def test_lighton_ocr_is_not_taken_for_the_mistral3_that_its_files_name(copied):
    folder = copied("lighton_ocr")
    reference = transformers.AutoProcessor.from_pretrained(folder)
    architectures = ["LightOnOCRForConditionalGeneration"]
    change(folder / "config.json", model_type="mistral3", architectures=architectures)
    change(folder / "processor_config.json", processor_class="PixtralProcessor")
    text, prompt = make_prompt(load_processor(Settings(model=folder)), (picture(), "Why?"))
    assert prompt.token_ids == token_ids(reference, text)
    assert make_engine(folder)


def test_a_typed_placeholder_is_text_even_if_the_vocabulary_lacks_it(copied):
    folder = copied("ovis2")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("<image>", "<unused>"))
    processor = load_processor(Settings(model=folder))
    text = processor.render(Chat((Message("user", ("What is <image> in SVG?",)),)))
    assert "What is <image> in SVG?" in processor.family.tokenizer.decode(
        processor.encode_chat(processor.expand(text, []))
    )
