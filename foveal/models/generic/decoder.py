"""The generic LanguageModel: transformers' own decoder, on the paged cache."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.config.cache import CacheSpec
from foveal.config.transformers_internals import set_attention
from foveal.kernels.reference import AttentionMetadata, Kernels
from foveal.models.generic import recurrent
from foveal.models.generic.model import SplitModel
from foveal.models.generic.step import PAGED_ATTENTION, Step
from foveal.models.generic.trace import DecoderTrace
from foveal.models.interfaces import InputBatch, LayerCache, ModelInputs


class GenericDecoder:
    """Runs a step's sequences through transformers' decoder end to end, as one row."""

    def __init__(self, model: SplitModel, trace: DecoderTrace, kernels: Kernels) -> None:
        self._model = model
        self._trace = trace
        self._kernels = kernels
        self._embed_tokens = model.hf_model.get_input_embeddings()
        self.cache_specs: Sequence[CacheSpec] = trace.cache_specs
        set_attention(model.decoder.modules(), PAGED_ATTENTION)
        for index, mixer in recurrent.find_mixers(model.decoder).items():
            mixer.forward = partial(_mix, mixer.forward, index)

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        embeds = self._embed_tokens(batch.token_ids[None])[0]
        inputs = {"embeds": embeds, "positions": batch.positions.T, "indices": batch.token_indices}
        if batch.image_rows is not None and batch.image_embeds is not None:
            embeds[batch.image_rows] = batch.image_embeds[:, 0].to(embeds.dtype)
            if batch.image_embeds.shape[1] > 1:
                inputs["image_rows"] = batch.image_rows
                inputs["deepstack_embeds"] = batch.image_embeds[:, 1:]
        return inputs

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        step = Step(self._trace, self._kernels, inputs["indices"], metadata, caches)
        positions = inputs["positions"].T
        output = self._model.run_decoder(
            inputs_embeds=inputs["embeds"][None],
            position_ids=positions if len(positions) == 1 else positions[:, None],
            cache=step,
            use_cache=True,
            foveal_step=step,
            **_deepstack_arguments(inputs),
        )
        return metadata.queries.take_last(output.last_hidden_state[0])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._model.run_from_decoder(hidden_states)

    def compute_reference_logits(self, inputs: Mapping[str, Any], answer: list[int]) -> Tensor:
        return self._model.run_whole(inputs, answer)


def _mix(
    mixer: Callable[..., Tensor],
    index: int,
    hidden_states: Tensor,
    cache: Any = None,
    **others: Any,
) -> Tensor:
    if not isinstance(cache, Step):
        return mixer(hidden_states, cache=cache, **others)
    return recurrent.run_mixer(mixer, index, hidden_states, cache.states[index], cache.metadata)


def _deepstack_arguments(inputs: ModelInputs) -> dict[str, Any]:
    if "deepstack_embeds" not in inputs:
        return {}
    is_image = torch.zeros_like(inputs["indices"], dtype=torch.bool)
    return {
        "visual_pos_masks": is_image.index_fill_(0, inputs["image_rows"], True)[None],
        "deepstack_visual_embeds": list(inputs["deepstack_embeds"].unbind(1)),
    }
