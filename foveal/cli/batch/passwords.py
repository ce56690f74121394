"""Opens encrypted PDFs with a password from a variable or a prompt."""

import asyncio
import getpass
import os
import signal
import sys

from foveal.cli.terminal import name_of, say, show_status
from foveal.errors import RequestError
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.pdf_pages import EncryptedPdfError
from foveal.protocol.chat import MediaFile

VARIABLE = "FOVEAL_PDF_PASSWORD"  # a flag would show in the list of processes
_NUM_PROMPTS = 3


class Passwords:
    """Tries the passwords that it knows on each file, so that a folder needs one prompt."""

    def __init__(self, decoders: DecoderPool, may_prompt: bool) -> None:
        self._decoders = decoders
        self._may_prompt = may_prompt
        self._known = [os.environ[VARIABLE]] if os.environ.get(VARIABLE) else []

    async def unlock(self, file: MediaFile, source: str) -> MediaFile:
        """Returns the file decrypted, which is kept in memory alone."""
        num_tried = 0
        num_prompts = _NUM_PROMPTS if self._may_prompt and sys.stdin.isatty() else 0
        while True:
            while num_tried < len(self._known):  # another file's prompt may add one meanwhile
                unlocked = await self._try(file, self._known[num_tried])
                if unlocked:
                    return unlocked
                num_tried += 1
            if 0 < num_prompts < _NUM_PROMPTS:
                say("That password is wrong.")
            password = _prompt(source) if num_prompts else ""
            if not password:
                break
            self._known.append(password)
            num_prompts -= 1
        if num_tried:
            raise RequestError(f"the PDF has another password. Set {VARIABLE} to that.")
        raise RequestError(f"the PDF is encrypted. Set {VARIABLE} to its password.")

    async def _try(self, file: MediaFile, password: str) -> MediaFile | None:
        password = password.encode(errors="replace").decode()  # or pdfium could not be given it
        try:
            return await asyncio.to_thread(self._decoders.decrypt, file, password)
        except EncryptedPdfError:
            return None


def _prompt(source: str) -> str:
    """Asks on the terminal. It holds up the loop, so that no progress bar is drawn over it."""
    show_status("")
    # The loop's own handler would only ask a task to stop, which cannot run until this returns.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return getpass.getpass(f"Password for {name_of(source)} (Enter skips it): ")
    except EOFError:
        return ""
    finally:
        signal.signal(signal.SIGINT, handler)
