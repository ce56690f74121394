"""What follows the decoder's last norm: logits for every token, for a few, or a vector."""

import torch
from torch import Tensor

from foveal.config.model import ModelConfig
from foveal.kernels.reference import Linear
from foveal.models.layers.linear import LinearFactory


def build_lm_head(
    config: ModelConfig, linears: LinearFactory, token_ids: tuple[int, ...] = ()
) -> Linear:
    """Returns the function that gives the logits of these tokens, or else of all."""
    module = linears.store.model.get_output_embeddings()
    if token_ids:
        rows = linears.exact.read(module).select(torch.tensor(token_ids))
        lm_head = linears.build(rows)
    else:
        lm_head = linears.high_precision.fuse(module)
    linears.store.model.set_output_embeddings(None)
    cap = config.final_logit_softcapping
    if not cap:
        return lm_head
    kernels = linears.kernels
    return lambda hidden_states: kernels.soft_cap(lm_head(hidden_states), float(cap))


def build_embedding_head(linears: LinearFactory) -> Linear:
    """Returns the model's projection to its vectors' size, if it has one.

    transformers projects every token. Projecting their mean gives the same, with far less work.
    """
    projection = getattr(linears.store.model.get_decoder(), "embedding_projection", None)
    return linears.exact.fuse(projection) if projection else _unchanged


def _unchanged(hidden_states: Tensor) -> Tensor:
    return hidden_states
