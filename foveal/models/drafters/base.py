"""What the native loader needs of a drafter before and while its weights are read."""

from collections.abc import Callable, Sequence
from typing import Protocol

from foveal.config.cache import CacheSpec
from foveal.kernels.reference import Kernels
from foveal.models.decoder import Decoder
from foveal.models.interfaces import Drafter, LanguageModel
from foveal.models.loading.store import WeightStore


class DrafterLoader(Protocol):
    title: str  # for the start-up summary
    cache_specs: Sequence[CacheSpec]  # which follow the decoder's

    def estimate_weight_bytes(self, kernels: Kernels) -> int: ...

    def count_draft_bytes(self, kernels: Kernels) -> float:
        """Returns the bytes of weights that are read for one draft token."""

    def check_kernels(self, kernels: Kernels) -> None:
        """Raises ArithmeticError unless the kernels that only the drafter calls are right."""

    def load(
        self, store: WeightStore, kernels: Kernels, build_decoder: Callable[[], Decoder]
    ) -> tuple[LanguageModel, Drafter]:
        """Reads the weights, and returns the model that the engine runs, and its drafter.

        `build_decoder` empties the decoder's `store`, so whatever is needed of that is read first.
        """
