"""Decides which LoRA adapters have a slot in the model, and so which sequences may run."""

from collections.abc import Iterable
from dataclasses import dataclass

from foveal.engine.scheduling.sequence import Sequence
from foveal.protocol.lora import Lora, PlacedLora


@dataclass(eq=False)
class _Slot:
    number: int
    lora: Lora | None = None
    num_running: int = 0
    # The newest sequence that had come when the adapter got the slot. All of those share its turn.
    last_serial: int = -1


class LoraScheduler:
    """Gives adapters their slots, in the order in which their sequences came.

    A slot changes hands only while no running sequence has it. If all are busy, the least recently
    used takes no newer sequences than the one that waits, or a steady stream would starve that.
    """

    def __init__(self, num_slots: int) -> None:
        self._slots = [_Slot(number) for number in range(1, num_slots + 1)]  # least recent first
        self._newest_serial = -1
        self._oldest_without_slot: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        if sequence.prompt.lora and not self._slots:
            raise ValueError("the request has an adapter, and the engine has no slot for one")
        self._newest_serial = sequence.serial

    def note_waiting(self, waiting: Iterable[Sequence]) -> None:
        """Finds who gets the next slot. Call it before `may_start`, and again after `start`."""
        if not self._slots:
            return
        held = {slot.lora for slot in self._slots}
        lacking = (s for s in waiting if s.prompt.lora and s.prompt.lora not in held)
        self._oldest_without_slot = min(lacking, key=lambda one: one.serial, default=None)

    def may_start(self, sequence: Sequence) -> bool:
        """Says whether a waiting sequence may have a slot now, if it needs one."""
        lora = sequence.prompt.lora
        if not lora:
            return True
        slot = self._find(lora)
        oldest = self._oldest_without_slot
        if not oldest:  # One whose grammar was not ready has not been counted, and has no slot.
            return slot is not None
        victim = self._choose_victim()
        if not slot:
            return lora == oldest.prompt.lora and not victim.num_running
        is_draining = slot is victim
        has_turn = sequence.serial <= max(oldest.serial, slot.last_serial)
        return has_turn or not is_draining

    def start(self, sequence: Sequence) -> None:
        """Gives a sequence that `may_start` its adapter's slot."""
        lora = sequence.prompt.lora
        if not lora:
            return
        slot = self._find(lora)
        if not slot:
            slot = self._choose_victim()
            slot.lora = lora
            slot.last_serial = self._newest_serial
        slot.num_running += 1
        self._slots.remove(slot)
        self._slots.append(slot)
        sequence.placed_lora = PlacedLora(lora, slot.number)

    def stop(self, sequence: Sequence) -> None:
        if sequence.placed_lora:
            slot = self._find(sequence.placed_lora.lora)
            assert slot
            slot.num_running -= 1

    def _find(self, lora: Lora) -> _Slot | None:
        return next((slot for slot in self._slots if slot.lora == lora), None)

    def _choose_victim(self) -> _Slot:
        """Returns the least recently used of the idle slots, or else of all."""
        return next((slot for slot in self._slots if not slot.num_running), self._slots[0])
