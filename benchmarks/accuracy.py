"""What each faster mode and weight format costs in accuracy, against the exact default.

    python -m benchmarks.accuracy [--only WORD] [NAME=FOLDER ...]

Each variant is made to write the exact mode's own answers about photos, charts and pages of text,
and its predictions are compared token by token. A folder is a quantised copy of the model. The
exit status is 1 if int8 or bfloat16 agrees on under 97% of top tokens, or has a mean KL over 0.005.
"""

import argparse
import random
import sys
from typing import Any, ClassVar

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from foveal import Sampling, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.config.quantization import AT_LOAD
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import platform
from foveal.engine.startup import start_engine
from foveal.kernels.cpu import onednn
from foveal.protocol.prompt import Prompt
from foveal.service.input_processor import load_processor
from tests.engines import make_prompts
from tests.helpers import SAMPLES, ask, image

WORDS = """harbour lantern meadow copper violin orchard pebble saddle timber walnut
blanket furnace glacier hammock kettle mustard parcel ribbon thistle velvet""".split()  # noqa: SIM905
ON_ONEDNN = {"exact": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantization": "int8"}}
VARIANTS = {  # the settings, and then the request's detail and max_image_tokens
    "--dtype bfloat16": ({"dtype": "bfloat16"}, "auto", None),
    **{f"--quantization {name}": ({"quantization": name}, "auto", None) for name in AT_LOAD},
    **{
        f"--kv-cache-dtype {name}": ({"kv_cache_dtype": name}, "auto", None)
        for name in ("float16", "bfloat16", "fp8")
    },
    **{
        f"{name}, on oneDNN": (settings | {"cpu_products": "onednn"}, "auto", None)
        for name, settings in ON_ONEDNN.items()
        if onednn.supports("int8" if name == "int8" else "bfloat16")
    },
    "--max-image-tokens 320": ({}, "auto", 320),
    "detail low": ({}, "low", None),
}
HELD_TO_THE_RULE = ("--dtype bfloat16", "--quantization int8")
NUM_TOKENS = 130


def chart(rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (640, 480), "white")
    font = ImageFont.load_default(18)
    pen = ImageDraw.Draw(picture)
    pen.text((220, 15), "Sales by product", "black", ImageFont.load_default(26))
    for i, name in enumerate(rng.sample(WORDS, 5)):
        value = rng.randint(10, 90)
        left = 50 + 115 * i
        pen.rectangle((left, 430 - 4 * value, left + 80, 430), f"hsl({70 * i}, 60%, 50%)")
        pen.text((left + 28, 408 - 4 * value), str(value), "black", font)
        pen.text((left + 5, 440), name, "black", font)
    return picture


def page(rng: random.Random) -> Image.Image:
    """A list whose print gets smaller line by line."""
    picture = Image.new("RGB", (1280, 960), "white")
    words = rng.sample(WORDS, 6)
    for i, (word, size) in enumerate(zip(words, (48, 36, 28, 22, 17, 13), strict=True)):
        line = f"{i + 1}. Remember to order the {word} before Friday."
        ImageDraw.Draw(picture).text(
            (60, 80 + 130 * i), line, "black", ImageFont.load_default(size)
        )
    return picture


def questions() -> list[tuple[Image.Image, str]]:
    rng = random.Random(0)
    photos = [Image.open(path) for path in sorted([*SAMPLES.glob("*.png"), *SAMPLES.glob("*.jpg")])]
    return [
        *((p.convert("RGB").resize((640, 480)), "Describe this image in detail.") for p in photos),
        *((chart(rng), "Describe this chart in detail.") for _ in range(3)),
        *((page(rng), "Transcribe all of the text.") for _ in range(3)),
    ]


class Answerer:
    """One variant's engine. Those whose encoders agree on a tile share their embeddings."""

    embeddings: ClassVar[dict[bytes, Any]] = {}

    def __init__(self, settings: Settings, sample: Prompt, stop_ids: frozenset[int]) -> None:
        self._engine, _ = start_engine(settings, Checkpoint.find(settings.model))
        self._stop_ids = stop_ids
        runner = self._engine.runner
        with torch.inference_mode():
            (encoded,) = runner.encoder_runner.encoder.encode([sample.tiles[0].tile])
        shared = self.embeddings.setdefault(encoded.numpy().tobytes(), vars(runner.encoder_cache))
        runner.encoder_cache.__dict__ = shared

    def answer(self, prompt: Prompt, forced: list[int] | None) -> tuple[list[int], torch.Tensor]:
        """Returns the tokens, and each one's log-probabilities over the vocabulary."""
        engine = self._engine
        ids = []
        rows = []

        def choose(logits: torch.Tensor, *_: object) -> torch.Tensor:
            rows.append(logits[0].log_softmax(-1))
            ids.append(forced[len(ids)] if forced else int(logits.argmax()))
            return torch.tensor([[ids[-1], 0.0]])

        engine.runner.sampler.sample = choose
        sampling = Sampling(max_tokens=NUM_TOKENS)
        engine.add_request(EngineCoreRequest(0, prompt, sampling, self._stop_ids))
        while engine.has_work:
            engine.step()
        return ids, torch.stack(rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy", description=__doc__.split("\n")[0]
    )
    parser.add_argument("folders", nargs="*", metavar="NAME=FOLDER")
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--only", default="", metavar="WORD", help="that the variants' names have")
    args = parser.parse_args()
    variants = {name: variant for name, variant in VARIANTS.items() if args.only in name}
    for name, _, folder in (one.partition("=") for one in args.folders):
        variants[name] = {"model": folder}, "auto", None
    transformers.logging.disable_progress_bar()
    platform.tune_process()
    processor = load_processor(Settings(model=args.model))
    processor.family.checkpoint.fetch_weights()

    def run(settings: dict[str, str], detail: str, cap: int | None, forced: list[Any]) -> list[Any]:
        chats = [ask(image(picture, detail), question) for picture, question in questions()]
        prompts = make_prompts(processor, *chats, max_image_tokens=cap)
        # Without drafts each step has one row, for `Answerer.answer` to record.
        fixed = {"model": args.model, "device": "cpu", "num_speculative_tokens": 0}
        answerer = Answerer(Settings(**fixed | settings), prompts[0], processor.eos_token_ids)
        return list(map(answerer.answer, prompts, forced))

    exact_ids, exact_rows = zip(*run({}, "auto", None, [None] * len(questions())), strict=True)
    exact = torch.cat(exact_rows)
    is_faulty = False
    print(f"{len(exact):,} answer tokens\n{'':28}{'same top':>10}{'mean KL':>10}")
    for name, variant in variants.items():
        logprobs = torch.cat([rows for _, rows in run(*variant, exact_ids)])
        same = (logprobs.argmax(-1) == exact.argmax(-1)).float().mean()
        divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        print(f"{name:28}{same:10.1%}{divergence:10.5f}", flush=True)
        is_faulty |= name in HELD_TO_THE_RULE and bool(same < 0.97 or divergence > 0.005)
    return int(is_faulty)


if __name__ == "__main__":
    sys.exit(main())
