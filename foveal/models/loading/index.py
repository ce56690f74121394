"""Sorts a checkpoint's tensors into lazy weights, and the dense ones that transformers loads."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import inf
from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foveal.config.quantization import QuantizationConfig
from foveal.kernels.reference import KVScales
from foveal.kernels.weights import dequantize
from foveal.models.loading.layouts import ModuleTensors, is_packed, open_layout
from foveal.models.loading.lazy import LazyParts, LazyWeight
from foveal.models.loading.names import Renamer
from foveal.models.loading.store import EXPERT_MATRICES, has_standard_experts

# Each projection's parameter, and its place among that parameter's outputs.
_PROJECTIONS = {
    "gate_proj": ("gate_up_proj", 0),
    "w1": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "w3": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
    "w2": ("down_proj", 0),
}
_ONE_EXPERT = re.compile(rf"(?P<stack>.+)\.(?P<index>\d+)\.(?P<name>{'|'.join(_PROJECTIONS)})")
# ModelOpt keeps a list of experts for each projection, as in experts.gate_proj.7.weight.
_BY_PROJECTION = re.compile(r"(?<=\.experts\.)(?P<name>(gate|up|down)_proj)\.(?P<index>\d+)\.")
_ALL_EXPERTS = re.compile(r"(?P<module>.+\.(gate_up|down)_proj)(_(weight_)?(?P<part>.+))?")
_KV_SCALE = re.compile(
    r"(?P<module>.+?)(\.attn|\.[qkv]_proj)?\.(?P<kind>q|k|v|kv|prob)_scale"
    r"|(?P<owner>.+)\.(?P<projection>[qkv])_proj\.output_scale"
)


class CheckpointIndex:
    """Finds each tensor's place in `meta_model` and checks it, reading only the smallest.

    Packed matrices become `lazy_weights`, and so do experts, which transformers would copy.
    """

    def __init__(
        self,
        owner: str,
        stored: dict[str, Tensor],
        meta_model: PreTrainedModel,
        config: QuantizationConfig | None,
    ) -> None:
        self._owner = owner
        self._model = meta_model
        self._config = config
        self._renamer = Renamer(meta_model)
        self._find_stack = cache(self._look_for_stack)
        self.dense: dict[str, Tensor] = {}  # by their stored names
        self._lazy: dict[str, dict[tuple[int, int], LazyWeight]] = defaultdict(dict)
        self._unpacked: dict[str, LazyWeight] = {}  # for modules that have no packed form
        self._kv_scales: dict[str, dict[str, float]] = defaultdict(dict)
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in stored.items():
            if not (config and self._add_kv_scale(name, tensor)):
                module, leaf = self._split(_BY_PROJECTION.sub(r"\g<index>.\g<name>.", name))
                modules[module][leaf] = tensor
        for module, tensors in modules.items():
            self._add_module(module, tensors)
        self.lazy_weights = {
            target: self._arrange(target, parts) for target, parts in self._lazy.items()
        }

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns what transformers is to load, with one number in place of each lazy weight."""
        state = dict(self.dense)
        for name, weight in self._unpacked.items():
            state[name] = dequantize(weight.read()).to(dtype)
        zero = torch.zeros((), dtype=dtype)
        for name in self.lazy_weights:
            state[name] = zero.expand(self._renamer.state[name].shape)
        return state

    def attach_kv_scales(self, model: PreTrainedModel) -> None:
        """Gives the model's attention modules the scales of their fp8 caches."""
        for path, scales in self._kv_scales.items():
            both = scales.get("kv", 1.0)
            module = model.get_submodule(path)
            module.foveal_kv_scales = KVScales(scales.get("k", both), scales.get("v", both))

    def _split(self, name: str) -> tuple[str, str]:
        """Returns a tensor's module and own name. A stack of experts counts as a module."""
        match = _ALL_EXPERTS.fullmatch(name)
        if match and self._find_stack(match["module"].rpartition(".")[0]):
            part = match["part"] or ""
            leaf = part if part.startswith("input") else f"weight_{part}".strip("_")
            return match["module"], leaf
        module, _, leaf = name.rpartition(".")
        return module, leaf

    def _add_kv_scale(self, name: str, tensor: Tensor) -> bool:
        """Records a tensor if it is an attention module's scale, and says whether it is.

        Where each head has one, the largest is taken. Queries and weights are never rounded.
        """
        match = _KV_SCALE.fullmatch(name)
        if not match:
            return False
        target = self._renamer.rename(f"{match['module'] or match['owner']}.o_proj.weight")
        if not target:
            return False
        scale = float(tensor.float().max()) if tensor.numel() else 0
        if not 0 < scale < inf:
            self._refuse(name, "is no scale above 0")
        kind = match["kind"] or match["projection"]
        self._kv_scales[target.removesuffix(".o_proj.weight")][kind] = scale
        return True

    def _look_for_stack(self, stored: str) -> str | None:
        """Returns the model's name for a stack of standard experts."""
        names = (f"{stored}.{leaf}" for leaf in ("down_proj", "0.down_proj.weight", "0.w2.weight"))
        targets = (self._renamer.rename(name, even_if_converted=True) for name in names)
        path = next(filter(None, targets), "").rpartition(".")[0]
        keeps_its_name = path.endswith(f".{stored.rpartition('.')[2]}")
        is_divided = "_moe." in path.replace(stored, "")  # into several of the model's stacks
        if (
            keeps_its_name
            and not is_divided
            and has_standard_experts(self._model.get_submodule(path))
        ):
            return path
        return None

    def _add_module(self, module: str, tensors: dict[str, Tensor]) -> None:
        parent, _, name = module.rpartition(".")
        expert = _ONE_EXPERT.fullmatch(module)
        stack = None
        if expert:
            stack = self._find_stack(expert["stack"])
        elif name in EXPERT_MATRICES:
            stack = self._find_stack(parent)

        if stack and expert:
            parameter, place = _PROJECTIONS[name]
            weight = self._open_whole(f"{module}.", tensors)
            self._lazy[f"{stack}.{parameter}"][int(expert["index"]), place] = weight
        elif stack:
            self._lazy[f"{stack}.{name}"] |= self._open_stack(module, f"{stack}.{name}", tensors)
        elif self._config and is_packed(tensors) and self._has_parameter(f"{module}.weight"):
            self._add_packed(module, tensors)
        else:
            self._add_dense(module, tensors)

    def _has_parameter(self, name: str) -> bool:
        return self._renamer.rename(name, even_if_converted=True) is not None

    def _add_dense(self, module: str, tensors: dict[str, Tensor]) -> None:
        for leaf, tensor in tensors.items():
            name = f"{module}.{leaf}".lstrip(".")
            if tensor.itemsize == 1 or not tensor.is_floating_point():
                target = self._renamer.rename(name, even_if_converted=True)
                if target and self._renamer.state[target].is_floating_point():
                    kind = str(tensor.dtype).removeprefix("torch.")
                    self._refuse(
                        name, f"is of type {kind}, with no scales that its config explains"
                    )
            self.dense[name] = tensor

    def _add_packed(self, module: str, tensors: dict[str, Tensor]) -> None:
        weight, left = self._open(f"{module}.", tensors)
        target = self._renamer.rename(f"{module}.weight")
        if target and type(self._model.get_submodule(target.removesuffix(".weight"))) is nn.Linear:
            self._check_shape(f"{module}.weight", weight, self._renamer.state[target].shape)
            self._lazy[target][0, 0] = weight
        else:
            self._unpacked[f"{module}.weight"] = weight
        if not self._has_parameter(f"{module}.bias"):
            _drop_empty_bias(left)
        self._add_dense(module, left)

    def _open(
        self, prefix: str, tensors: dict[str, Tensor]
    ) -> tuple[LazyWeight, dict[str, Tensor]]:
        """Returns a module's weight, and the tensors that are no part of it."""
        module = ModuleTensors(self._owner, prefix, tensors)
        if self._config and is_packed(tensors):
            return open_layout(module, self._config), module.left
        values = module.take("weight", (torch.bfloat16, torch.float16, torch.float32))
        return LazyWeight.dense(values), module.left

    def _open_whole(self, prefix: str, tensors: dict[str, Tensor]) -> LazyWeight:
        weight, left = self._open(prefix, tensors)
        _drop_empty_bias(left)
        if left:
            self._refuse(prefix + next(iter(left)), "is no part of its model or its format")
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
        size = num_outputs // _count_parts(target)
        for index in range(count):
            expert = {}
            for name, tensor in tensors.items():
                part = tensor[index] if tensor.ndim and len(tensor) == count else tensor
                expert[name] = part.T if is_transposed and part.ndim == 2 else part
            weight = self._open_whole(f"{module}: ", expert)
            self._check_shape(module, weight, (num_outputs, num_inputs))
            for place, start in enumerate(range(0, num_outputs, size)):
                yield (index, place), weight.select_outputs(range(start, start + size))

    def _arrange(self, target: str, parts: dict[tuple[int, int], LazyWeight]) -> LazyParts:
        *stacked, num_outputs, num_inputs = self._renamer.state[target].shape
        if not stacked:
            return [[parts[0, 0]]]
        num_parts = _count_parts(target)
        wanted = {(index, place) for index in range(stacked[0]) for place in range(num_parts)}
        mismatched = wanted ^ parts.keys()
        if mismatched:
            index, _ = min(mismatched)
            self._refuse(
                target, f"has {stacked[0]} experts, and number {index} is missing or extra"
            )
        for (index, place), weight in parts.items():
            self._check_shape(
                f"{target} of expert {index}", weight, (num_outputs // num_parts, num_inputs)
            )
            if _kind(weight) != _kind(parts[0, place]):
                self._refuse(target, f"has expert {index} in another format than expert 0")
        return [[parts[index, place] for place in range(num_parts)] for index in range(stacked[0])]

    def _check_shape(self, name: str, weight: LazyWeight, wanted: tuple[int, ...]) -> None:
        if weight.shape != tuple(wanted):
            self._refuse(name, f"stands for the shape {list(weight.shape)}, not {list(wanted)}")

    def _refuse(self, name: str, fault: str) -> NoReturn:
        ModuleTensors(self._owner, "", {}).refuse(name, fault)


def _count_parts(target: str) -> int:
    return EXPERT_MATRICES[target.rpartition(".")[2]]


def _kind(weight: LazyWeight) -> object:
    """Returns the scheme without act-order, which may by chance keep an expert's inputs as is."""
    return weight.scheme and weight.scheme._replace(has_columns=False)


def _drop_empty_bias(tensors: dict[str, Tensor]) -> None:
    """Drops the bias of zeros that AutoGPTQ stores for a layer that has none."""
    if "bias" in tensors and not tensors["bias"].any():
        del tensors["bias"]
