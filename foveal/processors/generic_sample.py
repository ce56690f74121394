"""Makes the prompt on which a generic model is compared with its own forward pass."""

from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from foveal.config.generic import refusing, run_processor
from foveal.config.model import UnsupportedError
from foveal.mm.decode import Pixels
from foveal.processors.base import Sample
from foveal.processors.processor import Processor
from foveal.protocol.chat import Chat, ImagePart, Message, Part
from foveal.protocol.prompt import PreparedImage

if TYPE_CHECKING:
    from foveal.processors.generic import Generic

_SIZES = [(64, 256), (224, 96)]  # heights and widths
_IMAGE = ImagePart(b"")


def make_sample(family: "Generic", chat_template: str | None) -> Sample:
    """Returns a prompt with two images, once its tokens equal those of transformers' processor.

    The images are tried together and apart, as some processors look at what is near one. In the
    sample itself each is one tile, since a grid of them would take a CPU minutes to encode twice.
    """
    processor = Processor(family, chat_template)
    rng = np.random.default_rng(0)
    pixels = [_make_noise(rng, height, width) for height, width in _SIZES]

    def make(parts: tuple[Part, ...], images: list[PreparedImage], **options: Any) -> Sample:
        message = Message("user", (*parts, "How do the pictures differ?"))
        text = processor.render(Chat((message,)))
        token_ids = processor.encode_chat(processor.expand(text, [image.text for image in images]))
        bos_token = family.tokenizer.bos_token
        if bos_token and text.startswith(bos_token):
            options["add_special_tokens"] = False  # as in the processor's `apply_chat_template`
        pil_images = [Image.fromarray(array) for array in pixels]
        inputs = run_processor(family.processor, text, pil_images, **options)
        if inputs["input_ids"][0].tolist() != token_ids:
            raise UnsupportedError("its processor does more to a prompt than expand each image")
        return Sample(processor.place(token_ids, images), dict(inputs))

    with refusing("its processor fails on a prompt with two pictures"):
        make((_IMAGE, _IMAGE), [family.prepare(array, "auto", None) for array in pixels])
        tiles = [family.as_one_tile(array) for array in pixels]
        return make(("Look:", _IMAGE, "and", _IMAGE), tiles, **family.one_tile_options)


def _make_noise(rng: np.random.Generator, height: int, width: int) -> Pixels:
    blocks = rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    return blocks.repeat(16, 0).repeat(16, 1)
