"""What int8, a cap on image tokens and low detail each cost in accuracy, against the exact default.

    python -m benchmarks.accuracy

Each variant is made to write the exact mode's own answers about photos, charts and pages of text,
and its predictions are compared token by token. It also reads six words from each page unaided.
The exit status is 1 if int8 agrees on under 97% of top tokens, or has a mean KL over 0.005.
"""

import argparse
import random
import sys
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from foveal import Sampling, Settings
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.runner import model_runner, platform
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.startup import start_engine
from foveal.protocol.prompt import Prompt
from foveal.service.input_processor import load_processor
from tests.engines import make_prompts
from tests.helpers import SAMPLES, ask, image

WORDS = """harbour lantern meadow copper violin orchard pebble saddle timber walnut
blanket furnace glacier hammock kettle mustard parcel ribbon thistle velvet""".split()  # noqa: SIM905
VARIANTS = {  # quantisation, detail and max_image_tokens
    "exact": (None, "auto", None),
    "--quantization int8": ("int8", "auto", None),
    "--max-image-tokens 320": (None, "auto", 320),
    "detail low": (None, "low", None),
}
NUM_TOKENS = 130


def chart(rng: random.Random) -> Image.Image:
    picture, font = Image.new("RGB", (640, 480), "white"), ImageFont.load_default(18)
    pen = ImageDraw.Draw(picture)
    pen.text((220, 15), "Sales by product", "black", ImageFont.load_default(26))
    for i, name in enumerate(rng.sample(WORDS, 5)):
        value, left = rng.randint(10, 90), 50 + 115 * i
        pen.rectangle((left, 430 - 4 * value, left + 80, 430), f"hsl({70 * i}, 60%, 50%)")
        pen.text((left + 28, 408 - 4 * value), str(value), "black", font)
        pen.text((left + 5, 440), name, "black", font)
    return picture


def page(rng: random.Random) -> tuple[Image.Image, list[str]]:
    """A list whose print gets smaller line by line."""
    picture, words = Image.new("RGB", (1280, 960), "white"), rng.sample(WORDS, 6)
    for i, (word, size) in enumerate(zip(words, (48, 36, 28, 22, 17, 13), strict=True)):
        line = f"{i + 1}. Remember to order the {word} before Friday."
        ImageDraw.Draw(picture).text(
            (60, 80 + 130 * i), line, "black", ImageFont.load_default(size)
        )
    return picture, words


def questions() -> list[tuple[Image.Image, str, list[str]]]:
    rng = random.Random(0)
    photos = [Image.open(path) for path in sorted([*SAMPLES.glob("*.png"), *SAMPLES.glob("*.jpg")])]
    return [
        *(
            (p.convert("RGB").resize((640, 480)), "Describe this image in detail.", [])
            for p in photos
        ),
        *((chart(rng), "Describe this chart in detail.", []) for _ in range(3)),
        *((p, "Transcribe all of the text.", words) for p, words in (page(rng) for _ in range(3))),
    ]


def answer(
    engine: EngineCore,
    prompt: Prompt,
    stop_ids: frozenset[int],
    forced: list[int] | None = None,
) -> tuple[list[int], torch.Tensor]:
    """The tokens, and each one's log-probabilities over the vocabulary."""
    ids, rows = [], []

    def choose(logits: torch.Tensor, _: list[Sequence]) -> list[Token]:
        rows.append(logits[0].log_softmax(-1))
        ids.append(forced[len(ids)] if forced else int(logits.argmax()))
        return [Token(ids[-1])]

    engine.add_request(EngineCoreRequest(0, prompt, Sampling(max_tokens=NUM_TOKENS), stop_ids))
    with patch.object(model_runner, "sample", choose):
        while engine.has_work:
            engine.step()
    return ids, torch.stack(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=Settings().model)
    model = parser.parse_args().model
    transformers.logging.disable_progress_bar()
    platform.tune_process()
    processor = load_processor(Settings(model=model))
    checkpoint, stops = processor.family.checkpoint, processor.eos_token_ids
    checkpoint.fetch_weights()
    engines = {
        kind: start_engine(Settings(model=model, device="cpu", quantization=kind), checkpoint)[0]
        for kind in (None, "int8")
    }

    found: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in VARIANTS}
    for picture, question, words in questions():
        exact_ids, exact = None, None
        for name, (kind, detail, cap) in VARIANTS.items():
            chat = ask(image(picture, detail), question)
            (prompt,) = make_prompts(processor, chat, max_image_tokens=cap)
            ids, logprobs = answer(engines[kind], prompt, stops, exact_ids)
            if exact is None:
                exact_ids, exact = ids, logprobs
            found[name]["same"] += (logprobs.argmax(-1) == exact.argmax(-1)).tolist()
            found[name]["kl"] += (exact.exp() * (exact - logprobs)).sum(-1).tolist()
            if words:
                said = processor.family.tokenizer.decode(answer(engines[kind], prompt, stops)[0])
                found[name]["read"] += [word in said.lower() for word in words]

    print(f"{len(found['exact']['same']):,} answer tokens")
    print(f"{'':24}{'same top':>10}{'mean KL':>10}{'words read':>12}")
    for name, own in found.items():
        print(
            f"{name:24}{np.mean(own['same']):10.1%}"
            f"{np.mean(own['kl']):10.4f}{sum(own['read']):6} of {len(own['read'])}"
        )
    int8 = found["--quantization int8"]
    return int(np.mean(int8["same"]) < 0.97 or np.mean(int8["kl"]) > 0.005)


if __name__ == "__main__":
    sys.exit(main())
