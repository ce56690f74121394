"""Writes matches as one HTML file of thumbnails, each of which links to its source."""

import asyncio
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from itertools import groupby
from pathlib import Path

import jinja2

from foveal.cli.batch.loader import MediaLoader
from foveal.cli.files import replacing
from foveal.cli.search.matches import Match
from foveal.cli.search.moments import VideoScanner
from foveal.cli.terminal import name_of, say
from foveal.errors import RequestError
from foveal.service.media.loader import PREVIEW_SIDE, thumbnail


async def write_sheet(
    path: str, title: str, matches: Sequence[Match], loader: MediaLoader, videos: VideoScanner
) -> None:
    thumbnails: dict[Match, str] = {}
    by_source = sorted(matches, key=lambda match: match.source)
    for source, group in groupby(by_source, lambda match: match.source):
        try:
            thumbnails |= await _make_thumbnails(source, list(group), loader, videos)
        except RequestError:
            say(f"{name_of(source)} can no longer be read, and has no thumbnail.")
    template = files("foveal.cli.search").joinpath("sheet.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=title, matches=matches, thumbnails=thumbnails, link_to=_link_to
    )
    with replacing(path, "--html") as file:
        file.write(page)


async def _make_thumbnails(
    source: str, matches: list[Match], loader: MediaLoader, videos: VideoScanner
) -> dict[Match, str]:
    media = await loader.load(str(Path(source).absolute()))
    thumbnails = {}
    for match in matches:
        page, time = match.place
        if time is None:
            decode = partial(loader.decode, media.file, page, PREVIEW_SIDE)
        else:
            decode = partial(videos.read_frame, media.file, time)
        thumbnails[match] = thumbnail(await asyncio.to_thread(decode))
    return thumbnails


def _link_to(match: Match) -> str:
    """Returns a link that opens a PDF at the page, or a video at the time."""
    link = Path(match.source).absolute().as_uri()
    page, time = match.place
    if page:
        return f"{link}#page={page}"
    return link if time is None else f"{link}#t={time}"
