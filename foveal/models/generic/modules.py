"""Finds the parts of transformers' model, and moves them onto the kernels."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from foveal.kernels.reference import Kernels
from foveal.models.layers.linear import Operation
from foveal.models.loading.store import WeightStore


def find_decoder(hf_model: PreTrainedModel) -> PreTrainedModel:
    """Returns the stack of text layers, without any output head."""
    decoder = hf_model.get_decoder()
    return getattr(decoder, "base_model", decoder)


def on_last_axis(operation: Operation) -> Operation:
    """Makes a kernel, which takes [rows, width], take transformers' tensors of any shape."""

    def apply(x: Tensor) -> Tensor:
        output = operation(x.reshape(-1, x.shape[-1]).contiguous())
        return output.view(*x.shape[:-1], output.shape[1])

    return apply


def place_rest(store: WeightStore, kernels: Kernels, stored: torch.dtype) -> None:
    """Moves the tensors that torch will compute with to the device, in the activations' type.

    One that the model keeps in float32 among 16-bit weights stays so.
    """

    def place(tensor: Tensor, is_weight: bool) -> Tensor:
        is_wide = tensor.dtype == torch.float32 and not (is_weight and stored == torch.float32)
        if is_wide or not tensor.is_floating_point():
            return tensor.to(kernels.device)
        return kernels.place(tensor)

    for parameter in store.model.parameters():
        parameter.data = place(parameter.data, is_weight=True)
        if parameter.numel() > 2**22:
            store.release_pages()
    for module in store.model.modules():
        if hasattr(getattr(module, "config", None), "dtype"):  # some models cast their inputs to it
            module.config.dtype = kernels.activation_dtype
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, place(buffer, is_weight=False))
