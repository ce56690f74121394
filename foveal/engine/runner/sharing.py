"""Gives a model its share of a device that the server's other models use too.

The share depends on the models that were named, and not on those that are loaded just now. So a
model gets the same context each time.
"""

import torch

from foveal.config.cache import CacheConfig, CacheKind, count_blocks
from foveal.config.settings import Settings
from foveal.config.sharing import Footprint, NoRoomError, Sharing
from foveal.engine.runner import memory

_PROCESS_BYTES = 2**29  # for the libraries, or a CUDA context
_WORKING_BYTES = 3 * 2**30  # that a model is taken to need beside its weights
_MAX_CLAIMED = 0.9  # of the capacity, by models that are planned to be loaded together
_LEAST_CONTEXT = 16_384
# Loading and profiling may find more than the estimate.
_SPARE_BYTES = 2**28
_SPARE_ACTIVATIONS = 0.35


class MemoryShare:
    """Plans one rank's memory. `free` is what that rank could take now."""

    def __init__(
        self, settings: Settings, sharing: Sharing, device: torch.device, rank: int, free: int
    ) -> None:
        self._settings = settings
        self._sharing = sharing
        self._free = free
        size = settings.tensor_parallel_size
        if device.type == "cpu":
            self._devices = frozenset({"cpu"})
            self._ranks_per_device = size
        else:
            first = device.index - rank
            self._devices = frozenset(f"cuda:{first + offset}" for offset in range(size))
            self._ranks_per_device = 1
        self._rivals = [other for other in sharing.loaded if other.devices & self._devices]
        earlier = [sharing.granted] if sharing.granted else self._rivals
        self._capacity = earlier[0].capacity if earlier else free * self._ranks_per_device

    @property
    def most_bytes(self) -> int:
        """What the rank could have, if its model were the only one."""
        return self._capacity // self._ranks_per_device - _PROCESS_BYTES

    def claim(self, budget: memory.MemoryBudget) -> None:
        """Lowers a budget to the share. Raises NoRoomError if loaded models are in the way."""
        wanted = self._count_least_bytes(budget)
        if not self._settings.kv_cache_tokens:
            wanted = max(wanted, self._count_fair_bytes())
        budget.available = min(budget.available, wanted)
        if self._sharing.granted or not self._rivals:
            return
        if budget.on_gpu:
            num_bytes = budget.available
        else:
            num_bytes = _count_planned_bytes(budget, memory.size_caches(self._settings, budget))
        footprint = self._to_footprint(num_bytes)
        if num_bytes > self._free or not footprint.fits_beside(self._rivals):
            error = NoRoomError("There is no room for the model beside those that are loaded.")
            error.footprint = footprint
            raise error

    def find_footprint(self, budget: memory.MemoryBudget, config: CacheConfig) -> Footprint:
        return self._to_footprint(_count_planned_bytes(budget, config))

    def _count_fair_bytes(self) -> int:
        """Divides the capacity by size, among the largest models that would fit together."""
        own_claim = self._sharing.weight_bytes + _WORKING_BYTES
        all_claims = own_claim
        for weight_bytes in self._sharing.others_weight_bytes:
            claim = weight_bytes + _WORKING_BYTES
            if all_claims + claim <= _MAX_CLAIMED * self._capacity:
                all_claims += claim
        share = self._capacity * own_claim // all_claims
        return share // self._ranks_per_device - _PROCESS_BYTES

    def _count_least_bytes(self, budget: memory.MemoryBudget) -> int:
        settings = self._settings
        context = settings.max_model_len or min(budget.max_positions, _LEAST_CONTEXT)
        cache_bytes = budget.layout.count_bytes(count_blocks(settings.kv_cache_tokens or context))
        if not budget.on_gpu:  # where the cache takes half of what is left
            cache_bytes *= 2
        parts = budget.parts(context)
        spare_bytes = _SPARE_BYTES + int(_SPARE_ACTIVATIONS * parts["activations"])
        return sum(parts.values()) + cache_bytes + spare_bytes

    def _to_footprint(self, num_bytes: int) -> Footprint:
        on_device = (num_bytes + _PROCESS_BYTES) * self._ranks_per_device
        return Footprint(self._devices, on_device, self._capacity)


def _count_planned_bytes(budget: memory.MemoryBudget, config: CacheConfig) -> int:
    cache_bytes = budget.layout.count_bytes(config.pools[CacheKind.FULL].num_blocks)
    return sum(budget.parts(config.max_model_len).values()) + cache_bytes
