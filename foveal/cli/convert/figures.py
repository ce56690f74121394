"""Cuts a page's figures out, saves them, and has a model describe them."""

import asyncio
import hashlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foveal.cli.batch.loader import MediaLoader, as_png
from foveal.cli.batch.question import Question
from foveal.cli.client.base import Client
from foveal.cli.client.http import ServedModel
from foveal.cli.convert.pages import Page
from foveal.cli.convert.prompts import is_named_docling
from foveal.cli.convert.sections import Figure, LinkedImage
from foveal.cli.convert.store import PageStore
from foveal.cli.files import temporary_path
from foveal.config.settings import DESCRIPTION_PROMPT
from foveal.errors import ConfigError
from foveal.mm.boxes import Box
from foveal.mm.decode import Pixels
from foveal.protocol.chat import MediaFile

_QUESTION = Question(DESCRIPTION_PROMPT, "auto", max_tokens=512, sampling={"temperature": 0})
_FILE_NAME = re.compile(r".*-figure-[0-9a-f]{12}\.png")


class Cutout(NamedTuple):
    """A figure, as it was cut out of its page."""

    png: MediaFile
    size: tuple[int, int]  # width and height, in pixels


class KeptFigure(NamedTuple):
    path: Path | None
    size: tuple[int, int]
    description: str | None

    def seen_from(self, folder: Path) -> Figure:
        if not self.path:
            return Figure(description=self.description)
        link = os.path.relpath(self.path.resolve(), folder.resolve())
        return Figure(LinkedImage(link, self.size), self.description)


@dataclass(frozen=True)
class Describer:
    """Describes each image once. The store has the descriptions beside the pages."""

    client: Client
    model: str
    loader: MediaLoader
    store: PageStore

    async def describe(self, image: MediaFile) -> str:
        key = hashlib.sha256(image.digest + ascii(self.model).encode()).hexdigest()[:32]
        if key not in self.store:
            answer = await _QUESTION.ask(self.client, self.loader, image, page=None)
            text = " ".join(answer.text.encode(errors="replace").decode().split())
            if answer.finish_reason == "length":
                text += " \N{HORIZONTAL ELLIPSIS}"
            self.store.add(key, Page(text))
        return self.store[key].text


@dataclass(frozen=True)
class FigureKeeper:
    loader: MediaLoader
    folder: Path | None
    describer: Describer | None

    async def cut_out(self, doctags: str, file: MediaFile, page: int | None) -> list[Cutout]:
        """Returns each figure that the model placed on a page."""

        def cut() -> list[Cutout]:
            from foveal.cli.convert.tree import read_written  # Docling takes a second to import

            _, regions = read_written(doctags)
            if not regions.figures:
                return []
            pixels = self.loader.decode(file, page)
            return [_crop(pixels, box) for box in regions.figures]

        return await asyncio.to_thread(cut)

    def save(self, image: MediaFile, source_name: str, page: int) -> Path | None:
        """Writes an image under a name that has its hash, so that it replaces no other."""
        if not self.folder:
            return None
        stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(source_name).stem)[:60].strip("-") or "page"
        path = self.folder / f"{stem}-{page}-figure-{image.digest.hex()[:12]}.png"
        try:
            if not path.exists():
                temporary_path(path).write_bytes(image.data)
                temporary_path(path).replace(path)
        except OSError as error:
            message = f"--figures {self.folder} cannot be written ({error.strerror})."
            raise ConfigError(message) from None
        return path


async def choose_figure_model(client: Client, name: str | None) -> ServedModel:
    """Returns the model that is named, or else the first that sees and writes no DocTags."""
    models = await client.list_models()
    if name:
        candidates = [model for model in models if model.name == name]
        fault = f"The server has no model {name} to describe figures"
    else:
        candidates = [model for model in models if _may_describe(model)]
        fault = "The server has no model that is known to describe figures"
    if not candidates:
        raise ConfigError(f"{fault}; serve one, and name it as --describe-figures MODEL.")
    return candidates[0]


def _may_describe(model: ServedModel) -> bool:
    sees = not model.capabilities or {"completion", "vision"} <= set(model.capabilities)
    return sees and not is_named_docling(model)


def is_saved_figure(source: str, folder: Path) -> bool:
    """Says whether a file is one that an earlier run saved, and so no page to convert."""
    path = Path(source)
    return bool(_FILE_NAME.fullmatch(path.name)) and path.resolve().parent == folder.resolve()


def _crop(pixels: Pixels, box: Box) -> Cutout:
    height, width, _ = pixels.shape
    rows = slice(math.floor(box.top * height), math.ceil(box.bottom * height))
    columns = slice(math.floor(box.left * width), math.ceil(box.right * width))
    figure = pixels[rows, columns]
    return Cutout(as_png(figure), size=(figure.shape[1], figure.shape[0]))
