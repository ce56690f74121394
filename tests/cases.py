"""A tiny checkpoint of one model type, with chats and their reference answers."""

from functools import cached_property

from foveal import Settings
from foveal.config.checkpoint import Checkpoint
from foveal.models.registry import open_model
from foveal.service.input_processor import load_processor
from tests import zoo
from tests.engines import Reference, Run, make_engine, make_prompts
from tests.helpers import ask, image, picture, say

LONG = "Tell me about the sea, and what the quick brown fox means by it, at length. " * 2
TEXT_CHATS = [
    ask(LONG),
    ask("Why?"),
    [say("system", "Be brief."), *ask(LONG), say("assistant", "No."), *ask("Please?")],
    ask(LONG[::-1]),
]
IMAGE_CHATS = [
    ask(LONG),
    ask(image(picture(1)), "Describe this image."),
    ask("First:", image(picture(2, (40, 200))), "Second:", image(picture(3, (7, 5))), "Compare."),
    [*ask(image(picture(1)), "What?"), say("assistant", "A cat."), *ask(image(picture(1)), "Now?")],
    ask(LONG, image(picture(4, (101, 93)))),
    ask(image(picture(5, (1, 1))), "This?"),
    ask(image(picture(6, (3, 499))), "That?"),
]


class Case:
    """One model type's checkpoint, with some chats and their plain answers."""

    def __init__(self, name, folder):
        self.name, self.folder = name, zoo.BUILDERS[name](folder)
        self.chats = IMAGE_CHATS if name in zoo.VISION else TEXT_CHATS
        self.processor = load_processor(Settings(model=folder))
        self.prompts = make_prompts(self.processor, *self.chats)

    def loader(self, rank=0, **settings):
        return open_model(Settings(**settings), Checkpoint.find(str(self.folder)), rank)

    def engine(self, **settings):
        return make_engine(self.folder, **settings)

    @cached_property
    def reference(self):
        return Reference(self.folder)

    @cached_property
    def plain(self):
        """Each prompt whole, alone and cold, on the reference kernels."""
        engine = self.engine(kernels="reference")
        vars(engine.scheduler.config)["max_num_pixels"] = 10**9
        answers = []
        for number, chat in enumerate(self.chats):
            salted = make_prompts(self.processor, chat, cache_salt=str(number))
            run = Run(engine, salted, max_tokens=24)
            assert run.stats.prefix_hits == 0
            answers += run.tokens
        return answers
