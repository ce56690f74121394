"""Gives a model its share of a device that the server's other models use too.

The share follows from the models that were named, so each leaves room for those that come later.
"""

from dataclasses import replace

import torch

from foveal.config.cache import CacheConfig, count_blocks
from foveal.config.settings import Settings
from foveal.config.sharing import Footprint, NoRoomError, Sharing
from foveal.engine.runner import memory

_PROCESS_BYTES = 2**29  # for the libraries, or a CUDA context
_WORKING_BYTES = 3 * 2**30  # that a model is taken to need beside its weights
_MAX_NEEDED = 0.9  # of the capacity, by models that are planned to be loaded together
_SURPLUS_TAKEN = 0.75  # the rest is left for any model that needs more than its fair share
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
        return self._to_rank_bytes(self._capacity)

    @property
    def fair_bytes(self) -> int:
        """The capacity, divided by size among the largest models that would fit together."""
        need = self._sharing.weight_bytes + _WORKING_BYTES
        total_need = need
        for weight_bytes in self._sharing.others_weight_bytes:
            others_need = weight_bytes + _WORKING_BYTES
            if total_need + others_need <= _MAX_NEEDED * self._capacity:
                total_need += others_need
        return self._to_rank_bytes(self._capacity * need // total_need)

    def choose_available(self, budget: memory.MemoryBudget) -> int:
        """Returns what the budget may use. Raises NoRoomError if loaded models are in the way."""
        share = self._count_share(budget)
        granted = self._sharing.granted
        if granted and budget.on_gpu:
            return self._to_rank_bytes(granted.num_bytes)
        if granted or not self._rivals:
            return share
        planned = share
        if not budget.on_gpu:  # where a plan may leave some of its share
            trial = replace(budget, available=share)
            config = memory.size_caches(self._settings, trial)
            planned = sum(trial.plan(config).values())
        num_taken = sum(rival.num_bytes for rival in self._rivals)
        room = min(self._free, self._to_rank_bytes(self._capacity - num_taken))
        if planned <= room:
            return share
        if self._count_least_bytes(budget) <= room:
            return room
        raise NoRoomError(self._to_footprint(budget, planned))

    def find_footprint(self, budget: memory.MemoryBudget, config: CacheConfig) -> Footprint:
        return self._to_footprint(budget, sum(budget.plan(config).values()))

    def _count_share(self, budget: memory.MemoryBudget) -> int:
        least = self._count_least_bytes(budget)
        if self._settings.kv_cache_tokens:
            return min(least, self.most_bytes)
        if self.fair_bytes == self.most_bytes:
            return self.most_bytes
        surplus = max(0, self.fair_bytes - least)
        return min(least + int(_SURPLUS_TAKEN * surplus), self.most_bytes)

    def _count_least_bytes(self, budget: memory.MemoryBudget) -> int:
        settings = self._settings
        context = settings.max_model_len or min(budget.max_positions, _LEAST_CONTEXT)
        cache_bytes = budget.layout.count_bytes(count_blocks(settings.kv_cache_tokens or context))
        if not budget.on_gpu:  # where the cache takes half of what is left
            cache_bytes *= 2
        parts = budget.parts(context)
        spare_bytes = _SPARE_BYTES + int(_SPARE_ACTIVATIONS * parts["activations"])
        return sum(parts.values()) + cache_bytes + spare_bytes

    def _to_footprint(self, budget: memory.MemoryBudget, num_bytes: int) -> Footprint:
        least_bytes = min(num_bytes, self._count_least_bytes(budget))
        return Footprint(
            devices=self._devices,
            num_bytes=(num_bytes + _PROCESS_BYTES) * self._ranks_per_device,
            least_bytes=(least_bytes + _PROCESS_BYTES) * self._ranks_per_device,
            capacity=self._capacity,
        )

    def _to_rank_bytes(self, device_bytes: int) -> int:
        return device_bytes // self._ranks_per_device - _PROCESS_BYTES
