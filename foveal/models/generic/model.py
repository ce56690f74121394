"""Splits transformers' model at its decoder, so that the engine can run the three parts apart.

What comes before the decoder embeds images, and what comes after it makes logits. Both stay the
model's own code, so a head's bias, scale or cap needs no description here.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from foveal.config.model import UnsupportedError
from foveal.config.transformers_internals import get_attention, set_attention
from foveal.kernels.reference import Kernels
from foveal.models.generic.modules import find_decoder


class _ReachedDecoderError(Exception):
    """Ends the model's forward pass early, with the arguments that its decoder was given."""


class SplitModel:
    """Runs a model up to its decoder, from its decoder on, or whole.

    Make it before changing any attention function, so that it can restore the model's own.
    """

    def __init__(self, hf_model: PreTrainedModel, kernels: Kernels, output_type: type) -> None:
        self.hf_model = hf_model
        self.decoder = find_decoder(hf_model)
        self._kernels = kernels
        self._output_type = output_type
        self._original_attention = self._read_attention()
        self._hidden_states: Tensor | None = None  # what the decoder is to return, if anything
        self.run_decoder = self.decoder.forward
        self.decoder.forward = self._stand_in

    def run_to_decoder(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments that the model would call its decoder with."""
        try:
            self.hf_model(**self._on_device(inputs), use_cache=False)
        except _ReachedDecoderError as reached:
            return dict(reached.args[0])
        raise ValueError("the model never called its decoder")

    def run_from_decoder(self, hidden_states: Tensor) -> Tensor:
        """Returns the logits that the model makes of its decoder's output."""
        self._hidden_states = hidden_states[None]
        zeros = hidden_states.new_zeros(1, len(hidden_states), dtype=torch.int64)
        try:
            logits: Tensor = self.hf_model(
                input_ids=zeros, position_ids=zeros, use_cache=False
            ).logits
        finally:
            self._hidden_states = None
        return logits[0]

    @torch.inference_mode()
    def run_whole(self, inputs: Mapping[str, Any], answer: list[int]) -> Tensor:
        """Returns the logits before each token of `answer`, from transformers' own `generate`."""
        num_prompt_tokens = inputs["input_ids"].shape[1]
        self.hf_model.generation_config = GenerationConfig()  # the checkpoint's may sample or stop
        with self._as_transformers_made_it():
            output = self.hf_model.generate(
                **self._on_device(inputs),
                max_new_tokens=len(answer),
                prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - num_prompt_tokens]],
                eos_token_id=None,
                use_cache=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(output.logits)

    @contextmanager
    def _as_transformers_made_it(self) -> Iterator[None]:
        attention = self._read_attention()
        try:
            self.decoder.forward = self._run_if_causal
            _restore_attention(self._original_attention)
            yield
        finally:
            self.decoder.forward = self._stand_in
            _restore_attention(attention)

    def _read_attention(self) -> dict[nn.Module, str | None]:
        modules = self.hf_model.modules()
        return {module: get_attention(module) for module in modules if hasattr(module, "config")}

    def _run_if_causal(self, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        """Refuses a mask that lets a token see later ones. Rounding could hide its effect."""
        masks = attention_mask.values() if isinstance(attention_mask, dict) else [attention_mask]
        for mask in masks:
            if isinstance(mask, Tensor) and mask.ndim == 4:
                allowed = mask if mask.dtype == torch.bool else mask == 0
                if allowed.triu(1 + mask.shape[3] - mask.shape[2]).any():
                    raise UnsupportedError("some of its prompt's tokens attend to later ones")
        return self.run_decoder(*args, attention_mask=attention_mask, **kwargs)

    def _stand_in(self, input_ids: Tensor | None = None, **arguments: Any) -> Any:
        if self._hidden_states is None:
            raise _ReachedDecoderError({"input_ids": input_ids, **arguments})
        return self._output_type(last_hidden_state=self._hidden_states)

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        def move(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            dtype = self._kernels.activation_dtype if value.is_floating_point() else None
            return value.to(self._kernels.device, dtype)

        return {name: move(value) for name, value in inputs.items()}


def _restore_attention(names: Mapping[nn.Module, str | None]) -> None:
    for module, name in names.items():
        set_attention([module], name)
