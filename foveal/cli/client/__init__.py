"""The commands' one client, of a server or of a model in this process."""

from collections.abc import Callable

from foveal.cli.client.base import Client
from foveal.cli.client.http import Target
from foveal.cli.client.server import ServerClient
from foveal.config.settings import ServerSettings, Settings


def open_client(
    settings: Settings,
    server: Target | None,
    on_status: Callable[[str], None],
    options: ServerSettings | None = None,
) -> Client:
    """Returns a client of the server, or else of a model that is loaded when it is first needed."""
    if server:
        return ServerClient(server)
    from foveal.cli.client.local import LocalClient

    return LocalClient(settings, options or ServerSettings(), on_status)
