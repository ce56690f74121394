"""Finds the parts of transformers' model, and moves them onto the kernels."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from foveal.kernels.reference import Kernels, Linear


def find_decoder(hf_model: Any) -> Any:
    """Returns the stack of text layers, without any output head."""
    decoder = hf_model.get_decoder()
    return getattr(decoder, "base_model", decoder)


def set_attention(modules: Iterable[Any], name: str) -> None:
    """Names the attention function of these modules, and not of the configs nested in theirs."""
    for module in modules:
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation_internal = name


def replace_linear(module: Any, linear: Linear | None, kernels: Kernels) -> None:
    """Makes an nn.Linear call `linear`, and drops its own weights. None: it is fused away."""
    module.forward = linear
    # Models read a module's weight to learn which type to compute in.
    module.weight = nn.Parameter(kernels.place(torch.empty(0)), requires_grad=False)
    module.bias = None


def place_rest(
    hf_model: Any, kernels: Kernels, stored: torch.dtype, release_pages: Callable[[], None]
) -> None:
    """Moves the tensors that torch will compute with to the device, in the activations' type.

    One that the model keeps in float32 among 16-bit weights stays so.
    """

    def place(tensor: Tensor, is_weight: bool) -> Tensor:
        is_wide = tensor.dtype == torch.float32 and not (is_weight and stored == torch.float32)
        if is_wide or not tensor.is_floating_point():
            return tensor.to(kernels.device)
        return kernels.place(tensor)

    for parameter in hf_model.parameters():
        parameter.data = place(parameter.data, is_weight=True)
        if parameter.numel() > 2**22:
            release_pages()
    for module in hf_model.modules():
        if hasattr(getattr(module, "config", None), "dtype"):  # some models cast their inputs to it
            module.config.dtype = kernels.activation_dtype
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, place(buffer, is_weight=False))
