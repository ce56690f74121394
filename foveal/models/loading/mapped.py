"""Maps safetensors files into memory, and gives their pages back once they have been read."""

import mmap
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from foveal.utils import memory


class MappedFiles:
    """Owns the files' maps. safetensors' own cannot be reached, so their pages cannot be freed."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def open(self, path: Path) -> dict[str, Tensor]:
        """Returns a file's tensors, which take no memory until they are read."""
        with safe_open(path, "pt") as stored:
            unread = {name: stored.get_tensor(name) for name in stored.offset_keys()}
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._maps.append(pages)
        # safetensors has checked that the tensors fill the end of the file, without gaps.
        offset = len(pages) - sum(tensor.nbytes for tensor in unread.values())
        tensors = {}
        for name, tensor in unread.items():
            if tensor.numel():
                flat = torch.frombuffer(
                    pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset
                )
                tensors[name] = flat.view(tensor.shape)
            else:
                tensors[name] = tensor.clone()
            offset += tensor.nbytes
        return tensors

    def release_pages(self) -> None:
        """Frees the pages that have been read, or each weight would be held twice.

        Nothing writes to them, so a page that is needed again is simply read again.
        """
        if sys.platform == "linux":
            for pages in self._maps:
                pages.madvise(mmap.MADV_DONTNEED)
            memory.trim()
