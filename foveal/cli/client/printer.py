"""Prints one answer as it comes."""

from foveal.cli.client.base import Answer, Callbacks, Client, Request
from foveal.cli.terminal import for_stdout, show_status
from foveal.protocol.outputs import Piece


class Printer:
    def __init__(self) -> None:
        self.text = ""  # all that has been shown, even of an answer that was stopped
        self._breaks = ""

    async def ask(self, client: Client, request: Request) -> Answer:
        try:
            return await client.chat(request, Callbacks(self._show, _show_tiles))
        finally:
            if self.text:
                print(flush=True)
            show_status("")

    def _show(self, piece: Piece) -> None:
        if not self.text:
            show_status("Thinking" if piece.reasoning and not piece.text else "")
        text = piece.text if self.text else piece.text.lstrip()
        self.text += text
        waiting = self._breaks + text  # line breaks wait, so that none trails the answer
        shown = waiting.rstrip("\n")
        self._breaks = waiting[len(shown) :]
        print(for_stdout(shown), end="", flush=True)


def _show_tiles(done: int, total: int) -> None:
    show_status(f"Looking at tile {done + 1} of {total}" if done < total else "")
