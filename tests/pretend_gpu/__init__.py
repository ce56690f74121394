"""A pretend GPU, on which the real engine starts and serves.

Its tensors lie in the CPU's memory, and torch is made to say that they are on `cuda:0`. A `Card`
keeps CUDA's rules, and notes each time that the host would have waited for it. Under
TRITON_INTERPRET=1 its answers are real. Otherwise nothing is launched and every product is zero,
and Triton's own binder says when a kernel would be compiled.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from tests.pretend_gpu import launches
from tests.pretend_gpu.card import Card
from tests.pretend_gpu.modes import Placement, Reads


@contextmanager
def pretend_gpu(**specifications):
    """Yields a Card, and fails at the end if a rule was broken, even if the engine caught that."""
    import foveal.engine.startup  # transformers would otherwise ask about the GPU as it loads
    import foveal.kernels.triton  # noqa: F401

    card = Card(**specifications)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **card.list_cuda_functions()))
        stack.enter_context(launches.watched(card))
        stack.enter_context(Placement(card, computes=launches.are_interpreted()))
        stack.enter_context(Reads(card))
        yield card
    assert not card.faults, card.faults
