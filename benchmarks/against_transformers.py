"""Time foveal and transformers, turn and turn about, on 640x480 photos that neither has seen.

    python benchmarks/against_transformers.py [--rounds 3] [--model-impl transformers]

Both compute in float32 at full detail, and the clock starts before the PNG is decoded.
"""

import argparse
import io
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

import foveal

SAMPLES = Path(__file__).parent.parent / "samples"
PROMPT = "Describe this image in detail."
NUM_TOKENS = 64


class Run(NamedTuple):
    times: list[float]  # from the start to each token
    text: str

    @property
    def rate(self) -> float:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


def new_photo(path: Path) -> bytes:
    """With faint noise, so that no cache holds any of its tiles."""
    pixels = np.array(Image.open(path).convert("RGB").resize((640, 480)))
    pixels ^= np.random.default_rng().integers(0, 2, pixels.shape, np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def run_foveal(model: foveal.Model, photo: bytes, detail: str) -> Run:
    image = {"type": "image_url", "image_url": {"url": photo, "detail": detail}}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": PROMPT}]}]
    # With logprobs there is a piece for every token, even one that has no text.
    sampling = foveal.Sampling(max_tokens=NUM_TOKENS, temperature=0, ignore_eos=True, logprobs=True)
    start = time.perf_counter()
    times = []
    text = ""
    for piece in model.stream(chat, sampling):
        times.append(time.perf_counter() - start)
        text += piece.text
    return Run(times, text)


def run_transformers(model: Any, processor: Any, photo: bytes, detail: str) -> Run:
    start = time.perf_counter()
    times = []

    def note_time(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter() - start)
        return scores

    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[Image.open(io.BytesIO(photo))],
        do_image_splitting=detail != "low",
        return_tensors="pt",
    )
    ids = model.generate(
        **inputs, max_new_tokens=NUM_TOKENS, eos_token_id=None, logits_processor=[note_time]
    )
    return Run(times, processor.decode(ids[0, -NUM_TOKENS:], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=foveal.Settings().model)
    parser.add_argument("--model-impl", default="auto", help="foveal's, as in foveal serve")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        args.model, dtype=torch.float32
    )
    photos = sorted([*SAMPLES.glob("*.png"), *SAMPLES.glob("*.jpg")])
    rounds = []
    settings = foveal.Settings(model=args.model, model_impl=args.model_impl, device="cpu")
    with foveal.Model(settings) as model:
        for number, detail in enumerate(["low", *["auto"] * args.rounds]):
            photo = new_photo(photos[number % len(photos)])
            theirs = run_transformers(reference, processor, photo, detail)
            ours = run_foveal(model, photo, detail)
            if number:  # the first is a warm-up
                rounds.append((ours, theirs))
                print(
                    f"round {number}: {ours.times[0]:.1f} s against {theirs.times[0]:.1f} s, "
                    f"{ours.rate:.1f} against {theirs.rate:.1f} tok/s",
                    flush=True,
                )

    first, rate = (
        [statistics.median(figure(run) for run in runs) for runs in zip(*rounds, strict=True)]
        for figure in (lambda run: run.times[0], lambda run: run.rate)
    )
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}; medians:")
    print(f"{'':16}{'foveal':>8}{'transformers':>14}")
    print(
        f"{'first token, s':16}{first[0]:8.1f}{first[1]:14.1f}  {first[1] / first[0]:.2f}x sooner"
    )
    print(f"{'decode, tok/s':16}{rate[0]:8.1f}{rate[1]:14.1f}  {rate[0] / rate[1]:.2f}x faster")
    print(f"Same text in {sum(a.text == b.text for a, b in rounds)} of {len(rounds)} rounds.")


if __name__ == "__main__":
    main()
