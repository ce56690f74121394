"""Chooses between a server and a model of the command's own."""

from collections.abc import Callable

from foveal.cli.batch.asker import Asker
from foveal.cli.batch.local import LocalAsker
from foveal.cli.batch.opener import Opener
from foveal.cli.batch.served import ServedAsker
from foveal.cli.client import Target
from foveal.config.settings import Settings


def open_asker(
    settings: Settings, server: Target | None, opener: Opener, on_status: Callable[[str], None]
) -> Asker:
    return ServedAsker(server, opener.decoders) if server else LocalAsker(settings, on_status)
