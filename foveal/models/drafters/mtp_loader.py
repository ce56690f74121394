"""Loads the `mtp.*` tensors of a Qwen3.5 checkpoint, for which transformers has no class."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import transformers
from torch import nn

from foveal.config.cache import CacheSpec
from foveal.config.checkpoint import Checkpoint
from foveal.config.files import read_headers
from foveal.config.model import ModelConfig
from foveal.config.pretrained import load_hf_config
from foveal.config.quantization import AT_LOAD
from foveal.config.settings import Settings
from foveal.kernels import checks
from foveal.kernels.reference import Kernels
from foveal.models.decoder import Decoder
from foveal.models.drafters.mtp import DecoderWithMtp, MtpHead, list_cache_specs
from foveal.models.interfaces import Drafter, LanguageModel
from foveal.models.layers.linear import LinearFactory
from foveal.models.loading.store import WeightStore
from foveal.models.loading.weights import ModelPart, open_weights
from foveal.models.sizes import count_step_bytes, count_weight_bytes, list_schemes

_PREFIX = "mtp."
# The output head is read for each draft, and only its best token matters, so it gets a small copy.
_LM_HEAD_SCHEME = AT_LOAD["int4"]


class MtpModel(transformers.PreTrainedModel):  # type: ignore[misc]
    """Has a parameter for each of the `mtp.*` tensors, under its name. It is never run."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.mtp: Any = transformers.AutoModel.from_config(config)
        self.mtp.embed_tokens = None
        norm_class = type(self.mtp.norm)
        self.mtp.pre_fc_norm_embedding = norm_class(size)
        self.mtp.pre_fc_norm_hidden = norm_class(size)
        self.mtp.fc = nn.Linear(2 * size, size, bias=False)
        self.post_init()

    def get_decoder(self) -> Any:
        return self.mtp

    def get_input_embeddings(self) -> None:
        return None


def has_mtp_head(settings: Settings, checkpoint: Checkpoint) -> bool:
    """Says whether a checkpoint has Qwen3.5's head. Some quantisers drop its tensors."""
    config = load_hf_config(checkpoint).get_text_config()
    is_known = (
        config.model_type in ("qwen3_5_text", "qwen3_5_moe_text")
        and getattr(config, "mtp_num_hidden_layers", 1) == 1
        and not getattr(config, "mtp_use_dedicated_embeddings", False)
    )
    if not is_known or settings.load_format == "dummy":
        return is_known
    names = read_headers(checkpoint.weight_files(), checkpoint.name)
    return any(name.startswith(_PREFIX) for name in names)


class MtpLoader:
    """The DrafterLoader of Qwen3.5 and its successors."""

    title = "the checkpoint's MTP head"

    def __init__(self, settings: Settings, checkpoint: Checkpoint, meta_store: WeightStore) -> None:
        hf_config = deepcopy(load_hf_config(checkpoint).get_text_config())
        hf_config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
        hf_config.update({"vocab_size": 1, "pad_token_id": None, "tie_word_embeddings": False})
        self._config = ModelConfig.from_hf_config(hf_config)
        self.cache_specs: Sequence[CacheSpec] = list_cache_specs(self._config)
        part = ModelPart(MtpModel, _PREFIX)
        self._weights, self._at_load = open_weights(checkpoint, hf_config, settings, part)
        lm_head = meta_store.peek(meta_store.model.get_output_embeddings())
        self._lm_head_scheme = lm_head.scheme or _LM_HEAD_SCHEME
        self._lm_head_bytes = self._lm_head_scheme.count_bytes(*lm_head.shape)

    def estimate_weight_bytes(self, kernels: Kernels) -> int:
        return count_weight_bytes(self._weights, self._at_load, kernels) + self._lm_head_bytes

    def count_draft_bytes(self, kernels: Kernels) -> float:
        layer_bytes = count_step_bytes(self._weights, self._at_load, kernels, self._config.experts)
        return layer_bytes + self._lm_head_bytes

    def check_kernels(self, kernels: Kernels) -> None:
        checks.check_scheme(kernels, self._lm_head_scheme)
        for scheme in list_schemes(self._weights, self._at_load):
            checks.check_scheme(kernels, scheme, self._config.experts)

    def load(
        self, store: WeightStore, kernels: Kernels, build_decoder: Callable[[], Decoder]
    ) -> tuple[LanguageModel, Drafter]:
        weight = store.peek(store.model.get_output_embeddings()).read()
        lm_head = LinearFactory(store, kernels, _LM_HEAD_SCHEME).build_copy(weight)
        del weight
        decoder = build_decoder()
        drafter_store = self._weights.open_store()
        linears = LinearFactory(drafter_store, kernels, self._at_load).for_decoder()
        head = MtpHead(decoder, linears, lm_head)
        drafter_store.release_pages()
        return DecoderWithMtp(decoder, head), head
