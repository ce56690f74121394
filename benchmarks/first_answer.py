"""How describe-image's default question compares with others, over a folder of pictures.

python -m benchmarks.first_answer FOLDER [--model MODEL] [--detail low] [--only WORD]
"""

import argparse
import asyncio
import re
import statistics
from pathlib import Path
from typing import Any

from foveal import AsyncModel, Reply, Sampling, Settings
from foveal.cli.batch.question import DESCRIPTION_SAMPLING
from foveal.config.settings import DEFAULT_PROMPT, DESCRIPTION_PROMPT

QUESTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": (DESCRIPTION_PROMPT, DESCRIPTION_SAMPLING),
    "plain": (DEFAULT_PROMPT, {}),
    "short": ("Describe this image in one short paragraph.", {}),
}


def repeats_a_sentence(text: str) -> bool:
    parts = (" ".join(re.findall(r"[^\W\d]+", part.lower())) for part in re.split(r"[.!?\n]", text))
    sentences = [part for part in parts if part.count(" ") >= 2]
    return len(set(sentences)) < len(sentences)


def summarise(replies: list[Reply]) -> str:
    words = [len(reply.text.split()) for reply in replies]
    cells = (
        sum(reply.finish_reason != "stop" for reply in replies),
        sum(repeats_a_sentence(reply.text) for reply in replies),
        sum(count < 15 for count in words),
        statistics.median(words),
    )
    return " | ".join(f"{cell:g}" for cell in cells)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--show", action="store_true", help="print each answer too")
    parser.add_argument("--detail", default="auto")
    parser.add_argument("--only", default="", metavar="WORD", help="that the questions' names have")
    args = parser.parse_args()
    pictures = sorted(args.folder.iterdir())
    print(f"| Of {len(pictures)} | Cut | Repeat a sentence | Under 15 words | Median words |")
    async with AsyncModel(args.model) as model:
        for name, (prompt, fields) in QUESTIONS.items():
            if args.only in name:
                sampling = Sampling(max_tokens=512, **fields)
                asked = (model.describe(p, prompt, sampling, detail=args.detail) for p in pictures)
                replies = await asyncio.gather(*asked)
                print(f"| {name} | {summarise(replies)} |", flush=True)
                for reply in replies if args.show else ():
                    print(repr(reply.text))


if __name__ == "__main__":
    asyncio.run(main())
