"""The torch modes that put tensors on a pretend GPU, and that notice when the host reads one."""

from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.pretend_gpu.card import DEVICE, unwatched

_PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_COPIES = {"to", "cpu", "cuda", "type_as"}
_FROM_PYTHON = {"tensor", "as_tensor", "new_tensor", "asarray"}
_TO_PYTHON = {"tolist", "numpy", "__array__"}
# These take only the shape or the identity of a tensor, which may be on another device.
_WITHOUT_DATA = {
    "__set__",
    "view_as",
    "expand_as",
    "_has_compatible_shallow_copy_type",
    "_parse_to",
}
_UNWRITTEN = {"empty", "empty_like", "new_empty"}
_READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
# The shape of their result depends on the data.
_SIZED_BY_DATA = {"nonzero", "masked_select", "unique_consecutive", "_unique2", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def list_tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class Placement(TorchFunctionMode):
    """Puts each result on the device that CUDA would, and refuses operands on two devices."""

    def __init__(self, card, computes):
        super().__init__()
        self._card = card
        self._computes = computes

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        card = self._card
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)
            if attribute in _PROPERTIES and card.holds(args[0]):
                return _PROPERTIES[attribute]
            return function(*args)
        if name in _WITHOUT_DATA:
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in _TO_PYTHON:
            return self._read(function, *args, **kwargs)
        if name in _COPIES:
            target, dtype, is_later = self._find_target(name, args, kwargs)
            if target and target.type != "meta" and _is_cuda(target) != card.holds(args[0]):
                return self._move(args[0], dtype, is_later)
            if target and target.type != "meta":
                function = partial(Tensor.to, dtype=dtype, copy=kwargs.get("copy", False))
                return self._call(name, function, args[:1], {})
        return self._call(name, function, args, kwargs)

    def _call(self, name, function, args, kwargs):
        card = self._card
        operands = list_tensors(args, kwargs)
        on_card = any(map(card.holds, operands))
        if on_card:
            self._check_devices(name, args, operands)
        if kwargs.get("device") is not None:
            on_card = _is_cuda(kwargs["device"])
            if on_card:
                kwargs = kwargs | {"device": "cpu"}
        if on_card and name in _FROM_PYTHON and not isinstance(args[-1], Tensor):
            card.wait("an upload")
        if not on_card:
            return function(*args, **kwargs)

        if name == "linear" and not self._computes:
            weight = kwargs["weight"] if "weight" in kwargs else args[1]
            return card.take(args[0].new_zeros(*args[0].shape[:-1], len(weight)))
        result = function(*args, **kwargs)
        for tensor in list_tensors(result):
            is_host_operand = any(tensor is x for x in operands) and not card.holds(tensor)
            if not is_host_operand:
                card.take(tensor)
        if name in _UNWRITTEN and not self._computes:  # as no kernel will write it
            with unwatched():
                result.untyped_storage().fill_(0)
        elif self._computes and name not in _UNWRITTEN:
            card.record(partial(_repeat, function, args, kwargs, list_tensors(result)))
        return result

    def _check_devices(self, name, args, operands):
        card = self._card
        on_host = [x for x in operands if not card.holds(x) and x.ndim and x.numel()]
        is_indexed = name in ("__getitem__", "__setitem__") and card.holds(args[0])
        indices = tree_leaves(args[1], is_leaf=lambda x: isinstance(x, list)) if is_indexed else []
        if any(isinstance(index, list) for index in indices):
            card.wait("an upload of indices")
        if not on_host:
            return
        if name == "copy_" or is_indexed:
            card.wait("a copy between devices")
        else:
            card.fail(f"{name} is given tensors on two devices")

    def _read(self, function, tensor, *args, **kwargs):
        self._card.check_arrived(tensor)
        if self._card.holds(tensor):
            if function.__name__ != "tolist":
                self._card.fail("NumPy cannot read the card's memory")
            self._card.wait("tolist")
        return function(tensor, *args, **kwargs)

    def _find_target(self, name, args, kwargs):
        """Returns the device and the type that a copy asks for, and whether it is non-blocking."""
        tensor, *rest = args
        if name in ("cpu", "cuda"):
            return torch.device(name), tensor.dtype, False
        if rest and isinstance(rest[0], Tensor):
            return DEVICE if self._card.holds(rest[0]) else rest[0].device, rest[0].dtype, False
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, is_later, _ = torch._C._nn._parse_to(*rest, **options)
        return device, dtype or tensor.dtype, is_later

    def _move(self, tensor, dtype, is_later):
        card = self._card
        copy = tensor.to(dtype, copy=True)
        is_download = card.holds(tensor)
        if not is_later:
            card.wait("a download" if is_download else "an upload")
        elif is_download:
            card.start_download(copy)
        else:
            card.refuse_capture("an upload")
        return copy if is_download else card.take(copy)


def _is_cuda(device):
    return torch.device(device).type == "cuda"


def _repeat(function, args, kwargs, results):
    """Makes a captured call again, into the tensors that it first returned."""
    for result, again in zip(results, list_tensors(function(*args, **kwargs)), strict=True):
        if again.data_ptr() != result.data_ptr():
            result.copy_(again)


class Reads(TorchDispatchMode):
    """Notices the operations that wait for the card, and those that read a download too soon."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            operands = list_tensors(args, kwargs)
            if not operation.is_view:
                for operand in operands:
                    self._card.check_arrived(operand)
            name = operation.overloadpacket.__name__
            if _waits(name, args, kwargs) and any(map(self._card.holds, operands)):
                self._card.wait(name)
            return operation(*args, **kwargs)


def _waits(name, args, kwargs):
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        has_counts = len(args) == 1 or isinstance(args[1], Tensor)
        return has_counts and kwargs.get("output_size") is None
    return name in _READS or name in _SIZED_BY_DATA
