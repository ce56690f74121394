"""Makes the prompt on which a generic model is compared with its own forward pass."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.config.generic import refusing, run_processor
from foveal.config.model import UnsupportedError
from foveal.processors.generic import Generic
from foveal.processors.processor import Processor
from foveal.protocol.chat import Chat, ImagePart, Message, Part
from foveal.protocol.prompt import PreparedImage, Prompt

_SIZES = [(64, 256), (224, 96)]  # heights and widths
_IMAGE = ImagePart(b"")


class Sample(NamedTuple):
    prompt: Prompt  # as the server makes it, one image at a time
    inputs: dict[str, Any]  # as transformers' processor makes them, all at once


def make_sample(family: Generic, chat_template: str | None) -> Sample:
    """Raises UnsupportedError unless the server's tokens are those of transformers' processor.

    Two pictures are tried together and apart, as some processors look at what is near one. In the
    sample itself each is one tile, since a grid of them would take a CPU minutes to encode twice.
    """
    processor, noise = Processor(family, chat_template), np.random.default_rng(0)
    coarse = [noise.integers(0, 256, (h // 16, w // 16, 3), np.uint8) for h, w in _SIZES]
    pixels = [blocks.repeat(16, 0).repeat(16, 1) for blocks in coarse]

    def make(parts: tuple[Part, ...], images: list[PreparedImage], **options: Any) -> Sample:
        text = processor.render(Chat((Message("user", (*parts, "How do the pictures differ?")),)))
        token_ids = processor.encode_chat(processor.expand(text, [image.text for image in images]))
        if (bos := family.tokenizer.bos_token) and text.startswith(bos):
            options["add_special_tokens"] = False  # as in the processor's `apply_chat_template`
        inputs = run_processor(family.processor, text, [*map(Image.fromarray, pixels)], **options)
        if inputs["input_ids"][0].tolist() != token_ids:
            raise UnsupportedError("its processor does more to a prompt than expand each image")
        return Sample(processor.place(token_ids, images), dict(inputs))

    with refusing("its processor fails on a prompt with two pictures"):
        make((_IMAGE, _IMAGE), [family.prepare(one, "auto", None) for one in pixels])
        tiles = [family.as_one_tile(one) for one in pixels]
        return make(("Look:", _IMAGE, "and", _IMAGE), tiles, **family.one_tile_options)
