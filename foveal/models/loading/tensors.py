"""Sorts a checkpoint's tensors into those that transformers loads, and lazy ones."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from math import inf
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from foveal.config.quantization import QuantizationConfig
from foveal.kernels.reference import KVScales
from foveal.kernels.weights import Dense, dequantize
from foveal.models.loading import lazy
from foveal.models.loading.layouts import ModuleTensors, is_packed, open_layout
from foveal.models.loading.lazy import LazyParts, LazyWeight
from foveal.models.loading.names import Renamer

# Each projection's parameter, and its place among that parameter's outputs.
_PROJECTIONS = {
    **dict.fromkeys(["gate_proj", "w1"], ("gate_up_proj", 0)),
    **dict.fromkeys(["up_proj", "w3"], ("gate_up_proj", 1)),
    **dict.fromkeys(["down_proj", "w2"], ("down_proj", 0)),
}
_ONE_EXPERT = re.compile(rf"(?P<stack>.+)\.(?P<index>\d+)\.(?P<name>{'|'.join(_PROJECTIONS)})")
_ALL_EXPERTS = re.compile(r"(?P<module>.+\.(gate_up|down)_proj)(_(weight_)?(?P<part>.+))?")
_KV_SCALE = re.compile(
    r"(?P<module>.+?)(\.attn|\.[qkv]_proj)?\.(?P<kind>q|k|v|kv|prob)_scale"
    r"|(?P<owner>.+)\.(?P<projection>[qkv])_proj\.output_scale"
)


class SortedTensors:
    """Checks each tensor against `meta_model`, without reading any but the smallest."""

    def __init__(
        self,
        owner: str,
        stored: dict[str, Tensor],
        meta_model: Any,
        config: QuantizationConfig | None,
    ) -> None:
        self._owner, self._model, self._config = owner, meta_model, config
        self._renamer = Renamer(meta_model)
        self._find_stack = cache(self._look_for_stack)
        self.dense: dict[str, Tensor] = {}  # by their stored names
        self._lazy: dict[str, dict[tuple[int, int], LazyWeight]] = defaultdict(dict)
        self._unpacked: dict[str, LazyWeight] = {}  # for modules that have no packed form
        self._kv_scales: dict[str, dict[str, float]] = defaultdict(dict)
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in stored.items():
            if not (config and self._add_kv_scale(name, tensor)):
                module, leaf = self._split(name, tensor)
                modules[module][leaf] = tensor
        for module, tensors in modules.items():
            self._add_module(module, tensors)
        self._parts = {target: self._arrange(target, found) for target, found in self._lazy.items()}

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns what transformers is to load, with one number in place of each lazy weight."""
        zero, state = torch.zeros((), dtype=dtype), self._renamer.state
        unpacked = {name: dequantize(w.read()).to(dtype) for name, w in self._unpacked.items()}
        return (
            self.dense | unpacked | {name: zero.expand(state[name].shape) for name in self._parts}
        )

    def attach_to(self, model: Any) -> Any:
        """Gives the model's modules their lazy weights and their KV cache's scales."""
        for target, parts in self._parts.items():
            path, _, name = target.rpartition(".")
            lazy.attach(model.get_submodule(path), name, parts)
        for path, scales in self._kv_scales.items():
            both = scales.get("kv", 1.0)
            found = KVScales(scales.get("k", both), scales.get("v", both))
            model.get_submodule(path).foveal_kv_scales = found
        return model

    def _split(self, name: str, tensor: Tensor) -> tuple[str, str]:
        """Returns a tensor's module and own name. A stack of experts counts as a module."""
        match = _ALL_EXPERTS.fullmatch(name)
        if match and self._find_stack(match["module"].rpartition(".")[0]):
            part = match["part"] or ""
            return match["module"], part if part.startswith("input") else f"weight_{part}".strip(
                "_"
            )
        module, _, leaf = name.rpartition(".")
        return module, leaf

    def _add_kv_scale(self, name: str, tensor: Tensor) -> bool:
        """Takes the largest where each head has one. Queries and weights are never rounded."""
        if not (match := _KV_SCALE.fullmatch(name)):
            return False
        if not (
            target := self._renamer.rename(f"{match['module'] or match['owner']}.o_proj.weight")
        ):
            return False
        if not (tensor.numel() and 0 < (scale := float(tensor.float().max())) < inf):
            self._refuse(name, "is no scale above 0")
        kind = match["kind"] or match["projection"]
        self._kv_scales[target.removesuffix(".o_proj.weight")][kind] = scale
        return True

    def _look_for_stack(self, stored: str) -> str | None:
        """Returns the model's name for a stack of usual experts."""
        names = (f"{stored}.{leaf}" for leaf in ("down_proj", "0.down_proj.weight", "0.w2.weight"))
        target = next(filter(None, (self._renamer.rename(name, True) for name in names)), "")
        path = target.rpartition(".")[0]
        is_whole = path.endswith(f".{stored.rpartition('.')[2]}") and "_moe." not in path.replace(
            stored, ""
        )
        return (
            path if is_whole and lazy.has_usual_experts(self._model.get_submodule(path)) else None
        )

    def _add_module(self, module: str, tensors: dict[str, Tensor]) -> None:
        parent, _, name = module.rpartition(".")
        one = _ONE_EXPERT.fullmatch(module)
        if one and (stack := self._find_stack(one["stack"])):
            parameter, place = _PROJECTIONS[name]
            weight = self._open_whole(f"{module}.", tensors)
            self._lazy[f"{stack}.{parameter}"][int(one["index"]), place] = weight
        elif name in ("gate_up_proj", "down_proj") and (stack := self._find_stack(parent)):
            self._lazy[f"{stack}.{name}"] |= self._open_stack(module, f"{stack}.{name}", tensors)
        elif self._config and is_packed(tensors) and self._renamer.rename(f"{module}.weight", True):
            self._add_packed(module, tensors)
        else:
            self._add_dense(module, tensors)

    def _add_dense(self, module: str, tensors: dict[str, Tensor]) -> None:
        for leaf, tensor in tensors.items():
            name = f"{module}.{leaf}".lstrip(".")
            if tensor.itemsize == 1 or not tensor.is_floating_point():
                target = self._renamer.rename(name, True)
                if target and self._renamer.state[target].is_floating_point():
                    kind = str(tensor.dtype).removeprefix("torch.")
                    self._refuse(
                        name, f"is of type {kind}, with no scales that its config explains"
                    )
            self.dense[name] = tensor

    def _add_packed(self, module: str, tensors: dict[str, Tensor]) -> None:
        weight, left = self._open(f"{module}.", tensors)
        if (target := self._renamer.rename(f"{module}.weight")) and type(
            self._model.get_submodule(target.removesuffix(".weight"))
        ) is nn.Linear:
            self._check_shape(f"{module}.weight", weight, self._renamer.state[target].shape)
            self._lazy[target][0, 0] = weight
        else:
            self._unpacked[f"{module}.weight"] = weight
        if not self._renamer.rename(f"{module}.bias", True):
            _drop_empty_bias(left)
        self._add_dense(module, left)

    def _open(
        self, prefix: str, tensors: dict[str, Tensor]
    ) -> tuple[LazyWeight, dict[str, Tensor]]:
        """Returns a module's weight, and the tensors that are no part of it."""
        own = ModuleTensors(self._owner, prefix, tensors)
        if self._config and is_packed(tensors):
            return open_layout(own, self._config), own.left
        values = own.take("weight", (torch.bfloat16, torch.float16, torch.float32))
        return LazyWeight((len(values), values.shape[1]), None, partial(Dense, values)), own.left

    def _open_whole(self, prefix: str, tensors: dict[str, Tensor]) -> LazyWeight:
        weight, left = self._open(prefix, tensors)
        _drop_empty_bias(left)
        for leaf in left:
            self._refuse(prefix + leaf, "is no part of its model or its format")
        return weight

    def _open_stack(
        self, module: str, target: str, tensors: dict[str, Tensor]
    ) -> Iterator[tuple[tuple[int, int], LazyWeight]]:
        """Takes apart tensors that hold every expert, as [inputs, outputs] in older checkpoints."""
        count, num_outputs, num_inputs = self._renamer.state[target].shape
        values = tensors.get("weight", tensors.get("weight_packed", torch.empty(0)))
        if values.ndim != 3 or len(values) != count:
            self._refuse(module, f"is missing, or is no stack of {count} matrices")
        is_transposed = values.shape[1] != num_outputs
        for index in range(count):
            own = {k: t[index] if t.ndim and len(t) == count else t for k, t in tensors.items()}
            if is_transposed:
                own = {k: t.T if t.ndim == 2 else t for k, t in own.items()}
            weight = self._open_whole(f"{module}: ", own)
            self._check_shape(module, weight, (num_outputs, num_inputs))
            num_parts = 1 + target.endswith("gate_up_proj")
            for place, start in enumerate(range(0, num_outputs, size := num_outputs // num_parts)):
                yield (index, place), weight.select_outputs(range(start, start + size))

    def _arrange(self, target: str, found: dict[tuple[int, int], LazyWeight]) -> LazyParts:
        *stacked, num_outputs, num_inputs = self._renamer.state[target].shape
        if not stacked:
            return [[found[0, 0]]]
        num_parts = 1 + target.endswith("gate_up_proj")
        wanted = {(index, place) for index in range(stacked[0]) for place in range(num_parts)}
        for index, _ in sorted(wanted ^ found.keys()):
            self._refuse(
                target, f"has {stacked[0]} experts, and number {index} is missing or extra"
            )
        for (index, place), weight in found.items():
            self._check_shape(
                f"{target} of expert {index}", weight, (num_outputs // num_parts, num_inputs)
            )
            if _kind(weight) != _kind(found[0, place]):
                self._refuse(target, f"has expert {index} in another format than expert 0")
        return [[found[index, place] for place in range(num_parts)] for index in range(stacked[0])]

    def _check_shape(self, name: str, weight: LazyWeight, wanted: tuple[int, ...]) -> None:
        if weight.shape != tuple(wanted):
            self._refuse(name, f"stands for the shape {list(weight.shape)}, not {list(wanted)}")

    def _refuse(self, name: str, fault: str) -> NoReturn:
        ModuleTensors(self._owner, "", {}).refuse(name, fault)


def _kind(weight: LazyWeight) -> object:
    """Leaves out act-order, which may by chance keep one expert's inputs in place."""
    return weight.scheme and weight.scheme._replace(has_columns=False)


def _drop_empty_bias(tensors: dict[str, Tensor]) -> None:
    """AutoGPTQ stores a bias of zeros for a layer that has none."""
    if "bias" in tensors and not tensors["bias"].any():
        del tensors["bias"]
