"""Makes the prompt on which a generic model is compared with its own forward pass."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.config.generic import refusing, run_processor
from foveal.config.model import UnsupportedError
from foveal.mm.decode import Pixels
from foveal.processors.generic import Generic
from foveal.processors.processor import Processor
from foveal.protocol.chat import Chat, ImagePart, Message, Part
from foveal.protocol.prompt import Prompt

# Heights and widths. They are strips because some processors enlarge a square to many tiles.
_SIZES = [(64, 256), (224, 64)]
_IMAGE = ImagePart(b"")


class Sample(NamedTuple):
    prompt: Prompt  # as the server makes it, one image at a time
    inputs: dict[str, Any]  # as transformers' processor makes them, all at once


def make_sample(family: Generic, chat_template: str | None) -> Sample:
    """Raises UnsupportedError unless the server's tokens are those of transformers' processor.

    There are two pictures, together and then apart, as some processors look at what is near one.
    """
    processor, noise = Processor(family, chat_template), np.random.default_rng(0)
    coarse = [noise.integers(0, 256, (h // 16, w // 16, 3), np.uint8) for h, w in _SIZES]
    pixels = [blocks.repeat(16, 0).repeat(16, 1) for blocks in coarse]
    with refusing("its processor fails on a prompt with two pictures"):
        images = [family.prepare(one, "auto", None) for one in pixels]
        for between in [(), ("and",)]:
            parts: tuple[Part, ...] = (
                "Look:",
                _IMAGE,
                *between,
                _IMAGE,
                "How do the two pictures differ?",
            )
            text = processor.render(Chat((Message("user", parts),)))
            token_ids = processor.encode_chat(processor.expand(text, [i.text for i in images]))
            inputs = _process_whole(family, text, pixels)
            if inputs["input_ids"][0].tolist() != token_ids:
                raise UnsupportedError("its processor does more to a prompt than expand each image")
        return Sample(processor.place(token_ids, images), inputs)


def _process_whole(family: Generic, text: str, pixels: list[Pixels]) -> dict[str, Any]:
    """Does what the processor's `apply_chat_template` does with a rendered chat."""
    bos = family.tokenizer.bos_token
    options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
    return dict(run_processor(family.processor, text, [*map(Image.fromarray, pixels)], **options))
