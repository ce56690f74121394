"""Qwen3.5's head for multi-token prediction: one more layer, with a KV cache of its own.

It takes a token and the hidden state that predicted it, and predicts the next. The two are cached
in the token's slot, not the hidden state's, so a block depends on no token after it, and the prefix
cache holds for the head too. The first slot is never read, as nothing predicted its token.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.config.cache import CacheSpec, RecurrentSpec, StateSpec
from foveal.config.model import ModelConfig
from foveal.kernels.reference import AttentionMetadata, Linear
from foveal.models.decoder import Decoder
from foveal.models.interfaces import InputBatch, LayerCache, ModelInputs, on_one_rank
from foveal.models.layers.attention import LayerInputs
from foveal.models.layers.decoder_layer import DecoderLayer
from foveal.models.layers.linear import LinearFactory
from foveal.models.layers.norm import RMSNorm

# The head's two caches are the last of all.
_KEYS = -2
_LAST_ROWS = -1


def list_cache_specs(config: ModelConfig) -> list[CacheSpec]:
    """Returns the head's KV cache, and a state for a last token's hidden state and RoPE angles."""
    last_row = StateSpec((config.hidden_size + 2 * config.num_rotary_pairs,))
    return [config.attention_spec, RecurrentSpec((last_row,))]


class MtpHead:
    """The Drafter of a Qwen3.5 checkpoint's `mtp.*` tensors."""

    has_own_cache = True

    def __init__(self, decoder: Decoder, linears: LinearFactory, lm_head: Linear) -> None:
        config = decoder.config
        module = linears.store.model.get_decoder()
        kernels = linears.kernels
        self._decoder = decoder
        self._kernels = kernels
        self._lm_head = lm_head
        self.embedding_norm = RMSNorm(module.pre_fc_norm_embedding.weight, config, kernels)
        self._hidden_norm = RMSNorm(module.pre_fc_norm_hidden.weight, config, kernels)
        self._fc = linears.fuse(module.fc)
        self._layer = DecoderLayer(module.layers[0], "full_attention", config, linears, on_one_rank)
        self._norm = RMSNorm(module.norm.weight, config, kernels)

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        # A pair has the position of its hidden state, as in vLLM.
        positions = (batch.positions - 1).clamp_min(0)
        inputs = self._decoder.prepare_inputs(replace(batch, positions=positions))
        inputs["hidden_states"] = batch.hidden_states_or_zeros(inputs["embeds"])
        inputs["first_keys"] = batch.token_indices.clamp_max(1)
        return inputs

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        metadata = replace(metadata, key_starts=inputs["first_keys"])
        layer_inputs = self._decoder.find_layer_inputs("full_attention", inputs, metadata)
        residual = self._join(self.embedding_norm(inputs["embeds"]), inputs["hidden_states"])
        attended = self._layer.attend(residual, None, layer_inputs, caches[_KEYS])
        return self._norm(residual, self._layer.feed_forward(residual, attended, None))

    def choose(self, output: Tensor) -> tuple[Tensor, Tensor]:
        _, token_ids = self._kernels.find_largest(self._lm_head(output))
        return token_ids, output

    def write_cache(
        self,
        normed_embeds: Tensor,
        hidden_states: Tensor,
        inputs: LayerInputs,
        caches: Sequence[LayerCache],
    ) -> None:
        """Caches the keys and values of the tokens that the decoder has just computed."""
        rows = [hidden_states, inputs.cos, inputs.sin]
        previous = [torch.empty_like(part) for part in rows]
        (last_rows,) = caches[_LAST_ROWS]
        self._kernels.run_captured(partial(_shift, rows, previous, last_rows, inputs.metadata))
        previous_states, cos, sin = previous
        residual = self._join(normed_embeds, previous_states)
        self._layer.write_cache(residual, LayerInputs(cos, sin, inputs.metadata), caches[_KEYS])

    def _join(self, normed_embeds: Tensor, hidden_states: Tensor) -> Tensor:
        return self._fc(self._kernels.join([normed_embeds, self._hidden_norm(hidden_states)]))


class DecoderWithMtp:
    """A LanguageModel that also fills its head's cache, so that drafting can begin at any step."""

    def __init__(self, decoder: Decoder, head: MtpHead) -> None:
        self._decoder = decoder
        self._head = head
        self.cache_specs: Sequence[CacheSpec] = [
            *decoder.cache_specs,
            *list_cache_specs(decoder.config),
        ]

    def prepare_inputs(self, batch: InputBatch) -> ModelInputs:
        return self._decoder.prepare_inputs(batch)

    def forward(
        self, inputs: ModelInputs, metadata: AttentionMetadata, caches: Sequence[LayerCache]
    ) -> Tensor:
        normed_embeds = self._head.embedding_norm(inputs["embeds"])  # which the layers overwrite
        hidden_states = self._decoder.run_layers(inputs, metadata, caches, keeps_all_rows=True)
        layer_inputs = self._decoder.find_layer_inputs("full_attention", inputs, metadata)
        self._head.write_cache(normed_embeds, hidden_states, layer_inputs, caches)
        return metadata.queries.take_last(hidden_states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._decoder.compute_logits(hidden_states)


def _shift(
    parts: list[Tensor], out: list[Tensor], last_rows: Tensor, metadata: AttentionMetadata
) -> None:
    """Gives each token the rows of the token before it, which may have been in an earlier step.

    A chunk's last row is kept as a recurrent state, so it is cached and rolled back like one.
    """
    assert metadata.state_indices is not None
    sources, targets = metadata.state_indices.unbind(1)
    queries = metadata.queries
    rows = torch.cat(parts, 1)
    # A graph's padding has no state, so it repeats the first sequence's write.
    writers = torch.where(targets >= 0, torch.arange(len(targets), device=targets.device), 0)
    last_rows[targets[writers]] = queries.take_last(rows)[writers]
    shifted = rows.roll(1, 0)
    shifted[queries.start_loc[:-1]] = torch.where(sources[:, None] >= 0, last_rows[sources], 0)
    torch.split_with_sizes_copy(shifted, [part.shape[1] for part in parts], 1, out=out)
