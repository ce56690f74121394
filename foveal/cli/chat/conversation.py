"""Holds a conversation in the terminal. A fault or Ctrl-C costs one message at most."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from foveal.cli.batch.asker import Asker, Picture, Request, explained, user_message
from foveal.cli.batch.askers import open_asker
from foveal.cli.batch.inputs import Pages
from foveal.cli.batch.opener import Opener
from foveal.cli.batch.printer import Printer
from foveal.cli.batch.progress import show_status
from foveal.cli.chat.attachments import split_message, unquoted
from foveal.cli.client import Target
from foveal.cli.terminal import escaped
from foveal.config.settings import Settings
from foveal.errors import ConfigError, FovealError
from foveal.protocol.chat import Detail, is_link

_USUAL_QUESTION = "Describe this image briefly."  # for a picture that comes alone
_HELP = """Put a picture's path or link in a message, or drag it in. Ctrl-C stops an answer.
/attach LINK adds a picture that has no suffix, /new starts again, and /quit or Ctrl-D ends."""


async def converse(
    settings: Settings, server: Target | None, fields: Request, detail: Detail
) -> int:
    async with (
        aclosing(Opener(settings, Pages())) as opener,
        aclosing(open_asker(settings, server, opener, show_status)) as asker,
    ):
        await asker.start()
        conversation = Conversation(asker, opener, fields, detail)
        async for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
            if line.strip() in ("/quit", "/exit", "/bye"):
                break
            await conversation.take(line)
    return int(conversation.has_failed and not sys.stdin.isatty())


@dataclass
class Conversation:
    asker: Asker
    opener: Opener
    fields: Request  # with the messages that every conversation begins with
    detail: Detail
    turns: list[dict[str, Any]] = field(default_factory=list)
    attached: list[Picture] = field(default_factory=list)  # for the next message
    has_failed: bool = False

    async def take(self, line: str) -> None:
        task, loop = asyncio.create_task(self._obey(line)), asyncio.get_running_loop()
        usual = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(task.cancel))
        try:
            await task
        except asyncio.CancelledError:
            _say("[stopped]")
        except ConfigError:
            raise
        except FovealError as error:
            self.has_failed = True
            is_full = error.code in ("context_length_exceeded", "too_many_images") and self.turns
            _say(f"error: {explained(error)}{' /new starts again.' if is_full else ''}")
        finally:
            signal.signal(signal.SIGINT, usual)

    async def _obey(self, line: str) -> None:
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/help" | "/attach"]:
                print(_HELP, file=sys.stderr)
            case ["/new" | "/clear"]:
                self.turns, self.attached = [], []
            case ["/attach", word]:
                source = unquoted(word.strip())
                source = source if is_link(source) else os.path.abspath(os.path.expanduser(source))
                self.attached += await self.opener.open_all([source])
            case _:
                await self._send(line)

    async def _send(self, line: str) -> None:
        typed = split_message(line)
        for name in typed.doubtful:
            _say(f"[{name} is no file here, so it is sent as text]")
        pictures = [*self.attached, *await self.opener.open_all(typed.sources)]
        message = user_message(pictures, typed.text or _USUAL_QUESTION, self.detail)
        messages, self.attached = [*self.fields["messages"], *self.turns, message], []
        printer = Printer()
        try:
            answer = await printer.ask(self.asker, self.fields | {"messages": messages})
        except asyncio.CancelledError:
            self._remember(message, printer.text)  # the model sees what the terminal shows
            raise
        self._remember(message, printer.text)
        if answer.finish_reason == "length":
            _say(f"[cut off after {answer.completion_tokens} tokens]")

    def _remember(self, message: dict[str, Any], answer: str) -> None:
        self.turns += [message, {"role": "assistant", "content": answer}]


def _say(text: str) -> None:
    print(escaped(text), file=sys.stderr, flush=True)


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
