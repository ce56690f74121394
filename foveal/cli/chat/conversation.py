"""Holds a conversation in the terminal. A fault or Ctrl-C costs one message at most."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from foveal.cli.batch.inputs import Pages
from foveal.cli.batch.loader import MediaLoader
from foveal.cli.chat.attachments import split_message, unquoted
from foveal.cli.client import open_client
from foveal.cli.client.base import Client, Request, explained, user_message
from foveal.cli.client.http import Json, Target
from foveal.cli.client.printer import Printer
from foveal.cli.terminal import say, show_status
from foveal.config.settings import Settings
from foveal.errors import ConfigError, FovealError
from foveal.protocol.chat import Detail, MediaFile, is_link

_DEFAULT_QUESTION = "Describe this image briefly."  # for a picture that comes alone
_HELP = """Put a picture's path or link in a message, or drag it in. Ctrl-C stops an answer.
/attach LINK adds a picture that has no suffix, /model NAME changes the model, /new starts again,
and /quit or Ctrl-D ends."""


async def converse(
    settings: Settings, server: Target | None, fields: Request, detail: Detail
) -> int:
    async with (
        aclosing(MediaLoader(settings, Pages())) as loader,
        aclosing(open_client(settings, server, show_status)) as client,
    ):
        await client.start()
        conversation = Conversation(client, loader, fields, detail)
        async for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
            if line.strip() in ("/quit", "/exit", "/bye"):
                break
            await conversation.take(line)
    return 1 if conversation.has_failed and not sys.stdin.isatty() else 0


@dataclass
class Conversation:
    client: Client
    loader: MediaLoader
    fields: Request  # with the messages that every conversation begins with
    detail: Detail
    turns: list[Json] = field(default_factory=list)
    attached: list[MediaFile] = field(default_factory=list)  # for the next message
    has_failed: bool = False

    async def take(self, line: str) -> None:
        """Obeys one typed line, until Ctrl-C."""
        task = asyncio.create_task(self._obey(line))
        loop = asyncio.get_running_loop()
        handler = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(task.cancel))
        try:
            await task
        except asyncio.CancelledError:
            say("[stopped]")
        except ConfigError:
            raise
        except FovealError as error:
            self.has_failed = True
            is_full = error.code in ("context_length_exceeded", "too_many_images") and self.turns
            say(f"error: {explained(error)}{' /new starts again.' if is_full else ''}")
        finally:
            signal.signal(signal.SIGINT, handler)

    async def _obey(self, line: str) -> None:
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/help" | "/attach"]:
                print(_HELP, file=sys.stderr)
            case ["/new" | "/clear"]:
                self.turns = []
                self.attached = []
            case ["/model"]:
                await self._list_models()
            case ["/model", word]:
                await self.client.switch_model(unquoted(word.strip()))
                say(f"[now asking {word.strip()}]")
            case ["/attach", word]:
                source = unquoted(word.strip())
                source = source if is_link(source) else os.path.abspath(os.path.expanduser(source))
                self.attached += await self.loader.load_all([source], self.client.max_images)
            case _:
                await self._send(line)

    async def _list_models(self) -> None:
        current = await self.client.find_model()
        for model in await self.client.list_models():
            say(f"{'*' if model.name == current.name else ' '} {model.name}")

    async def _send(self, line: str) -> None:
        typed = split_message(line)
        for name in typed.doubtful:
            say(f"[{name} is no file here, so it is sent as text]")
        files = self.attached + await self.loader.load_all(typed.sources, self.client.max_images)
        self.attached = []
        message = user_message(files, typed.text or _DEFAULT_QUESTION, self.detail)
        messages = [*self.fields["messages"], *self.turns, message]
        printer = Printer()
        try:
            answer = await printer.ask(self.client, self.fields | {"messages": messages})
        except asyncio.CancelledError:
            self._remember(message, printer.text)  # the model sees what the terminal shows
            raise
        self._remember(message, printer.text)
        if answer.finish_reason == "length":
            say(f"[cut off after {answer.completion_tokens} tokens]")

    def _remember(self, message: Json, answer: str) -> None:
        self.turns += [message, {"role": "assistant", "content": answer}]


async def _piped_lines() -> AsyncIterator[str]:
    while line := await asyncio.to_thread(sys.stdin.readline):
        yield line


async def _typed_lines() -> AsyncIterator[str]:
    print(_HELP, file=sys.stderr)
    session: PromptSession[str] = PromptSession("> ", history=_open_history())
    while True:
        try:
            yield await session.prompt_async()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _open_history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "foveal/history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
