"""Refuses a model that the generic backend cannot run, from its config and no weights."""

import torch

from foveal.config.checkpoint import Checkpoint
from foveal.config.generic import refusing
from foveal.config.pretrained import load_hf_config
from foveal.models.generic.modules import find_decoder
from foveal.models.generic.trace import DecoderTrace, trace_decoder
from foveal.models.loading.weights import build_on_meta


def trace_checkpoint(checkpoint: Checkpoint) -> DecoderTrace:
    """Returns what the decoder does with a few tokens, or raises UnsupportedError."""
    with refusing("its decoder cannot be run apart from the rest of it"):
        meta_model = build_on_meta(load_hf_config(checkpoint), torch.float32)
        return trace_decoder(find_decoder(meta_model))
