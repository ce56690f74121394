"""Finds the parameter that a checkpoint's tensor belongs to."""

import re

from torch import Tensor
from transformers import PreTrainedModel

from foveal.config.transformers_internals import make_key_renamer


class Renamer:
    """Turns a tensor's name in any release of transformers into its name now."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.state: dict[str, Tensor] = model.state_dict()
        self._rename = make_key_renamer(model, self.state)
        paths = {module: path for path, module in model.named_modules()}
        self._decoder_path = paths.get(model.get_decoder(), "")

    def rename(self, name: str, even_if_converted: bool = False) -> str | None:
        """Returns the parameter's name, or None if there is none or transformers rearranges it."""
        new_name, is_converted = self._rename(name)
        if new_name not in self.state and name in self.state:
            return name
        if is_converted and not even_if_converted:
            return None
        if new_name in self.state:
            return new_name
        # AutoModelForCausalLM loads some vision models' decoder alone, under the name `model`.
        in_decoder = re.sub(r"^model\.", f"{self._decoder_path}.", name)
        return in_decoder if in_decoder in self.state else None
