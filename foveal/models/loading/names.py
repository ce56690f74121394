"""Finds the parameter that a checkpoint's tensor belongs to."""

import re
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Renamer:
    """Turns a tensor's name in any release of transformers into its name now."""

    def __init__(self, model: Any) -> None:
        self.state: dict[str, Tensor] = model.state_dict()
        self._prefix, transforms = model.base_model_prefix, get_model_conversion_mapping(model)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        decoder = model.get_decoder()
        self._decoder = next((name for name, m in model.named_modules() if m is decoder), "")

    def rename(self, name: str, even_if_converted: bool = False) -> str | None:
        """Returns None if there is no such parameter, or if transformers rearranges the values."""
        new, converted = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.state
        )
        if new not in self.state and name in self.state:
            return name
        if converted and not even_if_converted:
            return None
        # AutoModelForCausalLM loads some vision models' decoder alone, under the name `model`.
        candidates = new, re.sub(r"^model\.", f"{self._decoder}.", name)
        return next((one for one in candidates if one in self.state), None)
