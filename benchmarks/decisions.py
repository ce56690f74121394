"""Measure how a question's wording changes its accuracy, and what more questions cost.

    python -m benchmarks.decisions accuracy [--model MODEL] [--pictures 20]
    python -m benchmarks.decisions speed [--model MODEL]

The pictures are drawn here, so every answer is known by construction.
"""

import argparse
import asyncio
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from foveal import Model, Question, Settings
from foveal.config.settings import DEFAULT_MODEL
from foveal.protocol.chat import Chat, ImagePart, Message
from foveal.protocol.decisions import DecisionRequest, PosedQuestion
from foveal.protocol.questions import Option, list_letters, pose, pose_by_letter, pose_by_word
from foveal.service.core import Service
from foveal.service.trace import Trace

_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
_SHAPES = ("circle", "square", "triangle", "hexagon")
_WORDS = ("invoice", "danger", "welcome", "fragile", "closed", "summer")
_CORNERS = ("top left", "top right", "bottom left", "bottom right")
_COUNTS = ("1", "2", "3", "4")
_OTHER_THINGS = (
    *("dog", "horse", "bicycle", "tree", "house", "boat", "flower", "book", "chair", "apple"),
    *("guitar", "clock", "bridge", "train", "shoe", "pizza", "lamp", "bird", "fish", "mountain"),
    *("phone", "ball", "key", "hat", "bus", "spoon"),
)
_SAMPLES = Path(__file__).parents[1] / "samples"
_PHOTOS = {"cat": "cat.png", "cup": "coffee.png", "rocket": "rocket.jpg", "woman": "astronaut.png"}
_NUM_ROUNDS = 5


class Known(NamedTuple):
    """A question and its answer. One with no choices has yes as 0 and no as 1."""

    text: str
    choices: Sequence[str] | None
    answer: int


def _options(choices: Sequence[str]) -> list[Option]:
    return [Option(choice) for choice in choices]


def _by_letter(text: str, choices: Sequence[str]) -> PosedQuestion:
    letters = list_letters(len(choices))
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True)]
    return pose([text], [*lines, "Answer with the letter."], letters, "")


def _by_word(text: str, choices: Sequence[str], line: str) -> PosedQuestion:
    return pose([text], [line.format(", ".join(choices))] if line else [], choices, "")


Wording = Callable[[str, Sequence[str]], PosedQuestion]
_CHOICE_WORDINGS: dict[str, Wording] = {
    "letters, under Choices:": lambda text, choices: pose_by_letter([text], _options(choices), ""),
    "letters, with no heading": _by_letter,
    "words, before the question": lambda text, choices: pose_by_word([text], _options(choices), ""),
    "words, after the question": lambda text, choices: _by_word(
        text, choices, "Options: {}.\nAnswer briefly."
    ),
    "words, not shown": lambda text, choices: _by_word(text, choices, "Answer briefly."),
}
_PREDICATE_WORDINGS: dict[str, Wording] = {
    "Answer yes or no.": lambda text, _: Question(text).pose(""),
    "yes or no, not asked for": lambda text, _: _by_word(text, ["yes", "no"], ""),
    "true or false": lambda text, _: _by_word(text, ["true", "false"], "Answer true or false."),
    "letters": lambda text, _: _by_letter(text, ["yes", "no"]),
}


def _choice(
    text: str, right: str, pool: Sequence[str], rng: random.Random, count: int = 4
) -> Known:
    choices = [right, *rng.sample([other for other in pool if other != right], count - 1)]
    rng.shuffle(choices)
    return Known(text, choices, choices.index(right))


def _predicate(text: str, right: str, pool: Sequence[str], rng: random.Random) -> Known:
    asked = rng.choice([right, rng.choice([one for one in pool if one != right])])
    return Known(text.format(asked), None, int(asked != right))


def _draw(rng: random.Random) -> tuple[Image.Image, list[Known]]:
    """Returns a picture with some shapes in one corner, a word, and a photo in another corner."""
    colour, shape, word, corner, count, subject = (
        rng.choice(list(pool)) for pool in (_COLOURS, _SHAPES, _WORDS, _CORNERS, _COUNTS, _PHOTOS)
    )
    picture = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(picture)
    row, column = divmod(_CORNERS.index(corner), 2)
    for place in rng.sample(range(4), int(count)):
        circle = (290 * column + 58 + 106 * (place % 2), 290 * row + 58 + 106 * (place // 2), 46)
        sides = {"circle": 64, "square": 4, "triangle": 3, "hexagon": 6}[shape]
        pen.regular_polygon(circle, sides, fill=colour)
    photo = Image.open(_SAMPLES / _PHOTOS[subject]).convert("RGB").resize((220, 220))
    picture.paste(photo, (290 * (1 - column), 290 * rng.randrange(2)))
    pen.text((256, 256), word, "black", ImageFont.load_default(48), anchor="mm")
    return picture, [
        _choice("What colour are the shapes?", colour, _COLOURS, rng),
        _choice("What are the coloured shapes?", shape, _SHAPES, rng),
        _choice("How many coloured shapes are there?", count, _COUNTS, rng),
        _choice("Where are the coloured shapes?", corner, _CORNERS, rng),
        _choice("Which word is written?", word, _WORDS, rng),
        _choice("What is in the photo?", subject, list(_PHOTOS), rng),
        _predicate("Are the shapes {}?", colour, _COLOURS, rng),
        _predicate("Is there a {}?", shape, _SHAPES, rng),
        _predicate("Is the word {} written?", word, _WORDS, rng),
        _predicate("Is there a {} in the photo?", subject, list(_PHOTOS), rng),
        _choice("Which word is written?", word, [*_WORDS, *_OTHER_THINGS], rng, 10),
        _choice("What is in the photo?", subject, [*_PHOTOS, *_OTHER_THINGS], rng, 10),
        _choice("What is in the photo?", subject, [*_PHOTOS, *_OTHER_THINGS], rng, 30),
    ]


async def measure_accuracy(model: str, num_pictures: int) -> None:
    rng = random.Random(0)
    outcomes: defaultdict[tuple[str, str], list[tuple[bool, float]]] = defaultdict(list)
    async with aclosing(Service(Settings(model=model))) as service:
        await service.start()
        for _ in range(num_pictures):
            picture, questions = _draw(rng)
            asked = [
                (name, known, wording(known.text, known.choices or ()))
                for known in questions
                for name, wording in (
                    _CHOICE_WORDINGS if known.choices else _PREDICATE_WORDINGS
                ).items()
            ]
            state = Chat((Message("user", (ImagePart(picture, "low"),)),))
            with service.admit(Trace()) as job:
                output = await job.decide(DecisionRequest(state, tuple(q for *_, q in asked)))
            for (name, known, _), distribution in zip(asked, output.answers, strict=True):
                outcome = (
                    distribution.best == known.answer,
                    distribution.probabilities[known.answer],
                )
                outcomes[
                    f"{len(known.choices)} options" if known.choices else "yes or no", name
                ].append(outcome)

    print("| Kind | Wording | Questions | Right | Log loss |\n| --- | --- | --- | --- | --- |")
    for (kind, name), results in outcomes.items():
        right = statistics.mean(is_right for is_right, _ in results)
        loss = statistics.mean(-math.log(max(probability, 1e-6)) for _, probability in results)
        print(f"| {kind} | {name} | {len(results)} | {right:.1%} | {loss:.2f} |")


def measure_speed(model_name: str) -> None:
    rng = random.Random(0)
    known = _draw(rng)[1][:10] + _draw(rng)[1][:10]
    # The numbers keep any two from being the same.
    questions = [Question(f"{n}. {one.text}", one.choices) for n, one in enumerate(known, 1)]
    photo = Image.open(_SAMPLES / "cat.png").convert("RGB")
    with Model(model_name) as model:
        model.decide(photo, questions, detail="low")
        for detail in ("auto", "low"):
            seconds: dict[int, list[float]] = {1: [], len(questions): []}
            for _ in range(_NUM_ROUNDS):
                for count, times in seconds.items():
                    new_photo = photo.rotate(rng.uniform(-10, 10))  # which no cache has
                    started = time.perf_counter()
                    model.decide(new_photo, questions[:count], detail=detail)
                    times.append(time.perf_counter() - started)
            one, many = map(statistics.median, seconds.values())
            print(f"detail {detail}: one {one:.2f} s, twenty {many:.2f} s, {many / one:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pictures", type=int, default=20)
    args = parser.parse_args()
    if args.what == "accuracy":
        asyncio.run(measure_accuracy(args.model, args.pictures))
    else:
        measure_speed(args.model)


if __name__ == "__main__":
    main()
