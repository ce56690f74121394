"""Asks the engine and transformers the same questions, with no image decoder's process to start."""

import numpy as np

from foveal import Settings
from foveal.protocol.chat import Chat, ImagePart, Message
from foveal.service.input_processor import load_processor
from tests.cases import LONG
from tests.engines import Reference, Run, make_engine
from tests.helpers import picture

QUESTIONS = [
    (LONG, picture(1), picture(2, (70, 190)), "or", picture(3, (99, 33)), "Which?"),
    (picture(1), "Describe this image."),
    ("Why?",),
]


def make_prompt(processor, parts):
    """Returns the rendered text, and the prompt."""
    pictures = [part for part in parts if not isinstance(part, str)]
    message = Message("user", tuple(p if isinstance(p, str) else ImagePart(b"") for p in parts))
    text = processor.render(Chat((message,)))
    images = [processor.vision.prepare(np.array(one), "auto", None) for one in pictures]
    token_ids = processor.encode_chat(processor.expand(text, [image.text for image in images]))
    return text, processor.place(token_ids, images)


def assert_equals_transformers(folder, questions=QUESTIONS, tolerance=2e-4, **settings):
    """The questions share their steps, and the first takes five."""
    processor = load_processor(Settings(model=folder, **settings))
    texts, prompts = zip(*(make_prompt(processor, parts) for parts in questions), strict=True)
    limits = {"max_num_batched_tokens": len(prompts[0].token_ids) // 5, "max_num_seqs": 3}
    engine = make_engine(folder, **limits, **settings)
    run, reference = Run(engine, prompts, max_tokens=3), Reference(folder)
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    for parts, text, prompt, tokens in zip(questions, texts, prompts, run.tokens, strict=True):
        if pictures := [part for part in parts if not isinstance(part, str)]:
            wants_types = "mm_token_type_ids" in reference.processor.model_input_names
            types = {"return_mm_token_type_ids": True} if wants_types else {}
            inputs = reference.processor(text=[text], images=pictures, **options, **types)
        else:
            inputs = reference.processor.tokenizer([text], **options)
        assert list(prompt.token_ids) == inputs["input_ids"][0].tolist()
        reference.check(tokens, inputs, tolerance)
