"""Makes LoRA adapters with PEFT, whose own forward pass is then the reference."""

import warnings
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from foveal import Settings
from foveal.config.adapter import ADAPTER_WEIGHTS, Adapter
from foveal.config.checkpoint import Checkpoint
from foveal.models.lora.checker import LoraChecker
from foveal.models.vision.tower import is_patch_embedding
from tests.engines import Reference, assert_generated


def list_layers(model, pattern=""):
    """Every linear layer, the token embeddings and the patch embedding."""

    def is_adaptable(module):
        is_patches = is_patch_embedding(module)
        return type(module) is nn.Linear or is_patches or module is model.get_input_embeddings()

    named = model.named_modules()
    return [name for name, module in named if is_adaptable(module) and pattern in name]


def train(reference, folder, seed=0, pattern="", **options):
    """Gives a reference's model a random adapter, saves that in `folder`, and returns it."""
    import peft

    usual = {"r": 4, "lora_alpha": 6, "target_modules": list_layers(reference.model, pattern)}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(**usual | options)
        reference.model = peft.get_peft_model(reference.model, config).eval()
        for weight in reference.model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
        reference.model.save_pretrained(folder)
    return reference


def read_lora(folder, base, **settings):
    settings = Settings(model=base, enable_lora=True, **settings)
    checker = LoraChecker(settings, Checkpoint.of(settings))
    return checker.check(Adapter.read(str(folder), folder), folder.name)


def edit_weights(folder, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}
    save_file(edit(tensors), folder / ADAPTER_WEIGHTS)


class Trained:
    """An adapter of a Case's model, as an engine takes it and as PEFT runs it."""

    def __init__(self, case, folder, base=None, **options):
        self.case = case
        self.folder = folder
        self.reference = train(Reference(base or case.folder), folder, **options)
        self.lora = read_lora(folder, base or case.folder)
        self._expected = {}

    def prompt(self, index):
        return replace(self.case.prompts[index], lora=self.lora)

    def check(self, tokens, index, tolerance=2e-4):
        key = (index, len(tokens))
        if key not in self._expected:
            inputs = self.reference.inputs(self.case.chats[index])
            self._expected[key] = self.reference.generate(inputs, len(tokens))
        assert_generated(tokens, *self._expected[key], tolerance)
