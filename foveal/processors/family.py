"""What the rest of foveal needs to know about a family of models."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor
from transformers import AutoProcessor

from foveal.chat import Detail
from foveal.checkpoint import Checkpoint
from foveal.errors import ConfigError, RequestError, brief
from foveal.mm.decoder_pool import Pixels
from foveal.prompt import PreparedImage


class Family(ABC):
    """`prepare` runs beside the API and `encode` in the engine; a Tile is all that they share."""

    model_types: ClassVar[tuple[str, ...]]
    template: ClassVar[str]  # the bundled chat template, for a checkpoint without one
    placeholder: ClassVar[str]  # what a chat template writes for an image
    image_markers: ClassVar[str]  # a regex for every token that an image expands to

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self.checkpoint = checkpoint
        self.config = config

    @cached_property
    def processor(self) -> Any:
        try:
            return AutoProcessor.from_pretrained(self.checkpoint.folder, trust_remote_code=False)
        except Exception as error:
            raise ConfigError(
                f"The tokenizer or image processor of {self.checkpoint.name} cannot be loaded "
                f"({brief(error)}); check that the checkpoint is complete."
            ) from error

    @property
    @abstractmethod
    def max_patches(self) -> int:
        """The most patches that the tower sees in one tile, for the memory budget."""

    @abstractmethod
    def prepare(self, pixels: Pixels, detail: Detail, max_tokens: int | None) -> PreparedImage:
        """Cut an image into tiles that yield at most `max_tokens` embeddings in all."""

    @abstractmethod
    def encode(self, model: Any, inputs: list[dict[str, Tensor]]) -> list[Tensor]:
        """Each tile's embeddings, [tokens, hidden], from its inputs on the model's device."""


def cap_too_low(least: int) -> RequestError:
    return RequestError(
        f"an image costs this model at least {least} tokens. Raise max_image_tokens to that.",
        code="invalid_value",
    )
