"""Chooses the layers that keep eight bits when a model is rounded to four at load."""

import re
from typing import Any
from weakref import WeakSet

from torch import nn

# A narrower model loses far more to four bits, and decodes quickly anyway.
_NARROW_BELOW = 1024


def find_high_precision(model: Any) -> WeakSet[nn.Module]:
    """Returns the decoder's linear layers whose errors cost the most for their size."""
    config = model.config.get_text_config()
    is_narrow = config.hidden_size < _NARROW_BELOW
    found: WeakSet[nn.Module] = WeakSet()
    for path, module in model.get_decoder().named_modules():
        if not isinstance(module, nn.Linear):
            continue
        name = path.rpartition(".")[2]
        match = re.search(r"layers\.(\d+)\.", path)
        is_costly = match and _is_costly(name, int(match[1]), config.num_hidden_layers)
        if name in ("k_proj", "v_proj") or (is_narrow and is_costly):
            found.add(module)
    return found


def _is_costly(name: str, index: int, num_layers: int) -> bool:
    """Picks about a quarter of a narrow model's weights, whose errors go straight to its output."""
    return name == "down_proj" or index >= num_layers - num_layers // 20
