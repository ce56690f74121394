"""Runs transformers' recurrent and convolutional layers on the states that the engine keeps."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from foveal.config.cache import RecurrentSpec, StateSpec
from foveal.config.transformers_internals import get_states, make_recurrent_layer
from foveal.kernels.reference import AttentionMetadata
from foveal.models.interfaces import LayerCache


def find_mixers(decoder: PreTrainedModel) -> dict[int, Any]:
    """Returns, by layer index, the modules that mix tokens with a convolution and a state."""
    return {
        module.layer_idx: module
        for module in decoder.modules()
        if hasattr(module, "layer_idx") and any(isinstance(c, nn.Conv1d) for c in module.children())
    }


def read_spec(layer: Any) -> RecurrentSpec:
    """Describes the convolution's state in a used cache layer, and then any recurrent state."""
    conv_state, recurrent_state = get_states(layer)
    specs = []
    if conv_state is not None:
        specs.append(StateSpec(tuple(conv_state.shape[1:])))
    if recurrent_state is not None:
        specs.append(StateSpec(tuple(recurrent_state.shape[1:]), is_float32=True))
    return RecurrentSpec(tuple(specs))


def run_mixer(
    mixer: Callable[..., Tensor],
    layer_index: int,
    hidden_states: Tensor,
    states: LayerCache,
    metadata: AttentionMetadata,
) -> Tensor:
    """Applies a mixer to a step's tokens, [1, tokens, hidden], so that no two sequences mix.

    Neighbouring sequences with as many tokens make one batch, as all the decode requests do.
    """
    outputs = []
    for rows, sources, targets in _batches(metadata):
        layer = make_recurrent_layer([_read(tensor, sources) for tensor in states])
        batch = hidden_states[0, rows].unflatten(0, (len(sources), -1))
        outputs.append(mixer(batch, cache=Cache([layer] * (layer_index + 1))).flatten(0, 1))
        updated = [state for state in get_states(layer) if state is not None]
        for tensor, values in zip(states, updated, strict=False):
            for target, value in zip(targets, values, strict=True):
                if target >= 0:
                    tensor[target] = value
    return torch.cat(outputs)[None]


def _batches(metadata: AttentionMetadata) -> Iterator[tuple[slice, list[int], list[int]]]:
    """Yields each batch's rows and states. A draft has to wait for the state that it reads."""
    batches: list[list[tuple[int, int, int, int]]] = []
    last_length = last_target = None
    for start, stop, source, target in metadata.recurrences():
        if stop - start != last_length or 0 <= source == last_target:
            batches.append([])
        batches[-1].append((start, stop, source, target))
        last_length = stop - start
        last_target = target
    for batch in batches:
        starts, stops, sources, targets = map(list, zip(*batch, strict=True))
        yield slice(starts[0], stops[-1]), sources, targets


def _read(states: Tensor, sources: list[int]) -> Tensor:
    return torch.stack([states[i] if i >= 0 else torch.zeros_like(states[0]) for i in sources])
