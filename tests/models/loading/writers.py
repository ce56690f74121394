"""Quantises a checkpoint as each tool would, and writes its dequantised twin for transformers.

compressed-tensors writes its own formats. The other tools' layouts are spelled out here, and
`test_layouts.py` holds the reader to tensors that those tools wrote.
"""

import json
import re
import shutil
from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

GROUP, BLOCK = 32, (24, 32)
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
FP8 = {"num_bits": 8, "type": "float"}
COMPRESSED = {
    "W4A16": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": GROUP}),
    "W4A16_ASYM": (
        "pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False},
    ),
    "W8A16": ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "W8A8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "FP8": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "FP8_DYNAMIC": ("float-quantized", FP8 | {"strategy": "channel"}),
    "FP8_BLOCK": ("float-quantized", FP8 | {"strategy": "block", "block_structure": list(BLOCK)}),
    "NVFP4": ("nvfp4-pack-quantized", NVFP4),
}


def compress(name, weight):
    """Returns a module's tensors, and the matrix that they stand for."""
    layout, arguments = COMPRESSED[name]
    args, (num_outputs, num_inputs) = QuantizationArgs(**arguments), weight.shape
    height, width = {"tensor": weight.shape, "block": BLOCK}.get(
        args.strategy, (1, args.group_size or num_inputs)
    )
    padded = F.pad(weight, (0, -num_inputs % width, 0, -num_outputs % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = {"weight": weight}
    if name == "NVFP4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale")
    )
    state["weight_scale"] = scale.flatten() if args.strategy == "tensor" else scale
    state |= {} if args.symmetric else {"weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(layout)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    tensors = compressor.compress(state, scheme)
    values = compressor.decompress(tensors, scheme)["weight"]
    if name == "NVFP4":  # the package rounds its answer to bfloat16, so it is given scales of 1
        ones = {"weight_scale": torch.ones_like(scale), "weight_global_scale": torch.ones(1)}
        values = compressor.decompress(tensors | ones, scheme)["weight"].float()
        values *= (scale / state["weight_global_scale"]).repeat_interleave(16, 1)
    return tensors, values


def renamed(name, names, weight):
    tensors, values = compress(name, weight)
    return {names.get(key, key): tensor for key, tensor in tensors.items()}, values


def modelopt_fp8(weight):
    tensors, values = compress("FP8", weight)
    return tensors | {
        "weight_scale": tensors["weight_scale"][0],
        "input_scale": torch.tensor(3.0),
    }, values


def modelopt_nvfp4(weight):
    tensors, values = renamed("NVFP4", {"weight_packed": "weight"}, weight)
    tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
    return tensors, values


def round_groups(weight, groups, bits):
    """Returns codes [inputs, outputs], scales and zeros [groups, outputs], and the matrix."""
    columns, top = [weight.T[groups == g] for g in range(int(groups.max()) + 1)], 2**bits - 1
    low = torch.stack([own.amin(0).clamp_max(0) for own in columns])
    high = torch.stack([own.amax(0).clamp_min(1e-3) for own in columns])
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top).long()
    codes = ((weight.T / scales[groups]).round().long() + zeros[groups]).clamp(0, top)
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups].float()).T


def to_words(codes, places, bits=4):
    """Packs the last axis. A word's i-th field holds the code at `places[i]`."""
    runs = codes.unflatten(-1, (-1, len(places)))
    return sum(runs[..., place] << bits * i for i, place in enumerate(places)).int()


def awq(weight):
    codes, scales, zeros, values = round_groups(weight, torch.arange(weight.shape[1]) // GROUP, 4)
    pack = partial(to_words, places=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}, values


def gptq(bits, act_order, weight):
    """Act-order differs from one matrix to the next, though a real q, k and v share theirs."""
    num_inputs = weight.shape[1]
    groups = (weight.abs().sum(0).argsort() if act_order else torch.arange(num_inputs)) // GROUP
    codes, scales, zeros, values = round_groups(weight, groups, bits)
    pack = partial(to_words, places=range(32 // bits), bits=bits)
    lowered = pack(zeros) - pack(torch.ones_like(zeros))
    tensors = {"qweight": pack(codes.T).T, "qzeros": lowered, "scales": scales}
    return tensors | {"g_idx": groups.int()}, values


def _compressed_config(name):
    layout, arguments = COMPRESSED[name]
    group = {"targets": ["Linear"], "weights": QuantizationArgs(**arguments).model_dump()}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


def _mixed(path, weight):
    """Even a fused q, k and v differ here: one is dense, one FP8 and one NVFP4."""
    if "k_proj" in path:
        return {"weight": weight.bfloat16()}, weight.bfloat16().float()
    return (
        modelopt_fp8(weight)
        if re.search("q_proj|down_proj|out_proj", path)
        else modelopt_nvfp4(weight)
    )


def _for_all(write):
    return lambda _, weight: write(weight)


_GPTQ = {"quant_method": "gptq", "group_size": GROUP}
_ALGORITHMS = {"mlp": {"quant_algo": "W4A16_NVFP4"}, "self_attn": {"quant_algo": "FP8"}}
FORMATS = {
    **{name: (_for_all(partial(compress, name)), _compressed_config(name)) for name in COMPRESSED},
    "fp8": (
        _for_all(partial(renamed, "FP8_BLOCK", {"weight_scale": "weight_scale_inv"})),
        {"quant_method": "fp8", "weight_block_size": list(BLOCK)},
    ),
    "modelopt FP8": (_for_all(modelopt_fp8), {"quantization": {"quant_algo": "FP8"}}),
    "modelopt mixed": (
        _mixed,
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": _ALGORITHMS,
        },
    ),
    "awq": (_for_all(awq), {"quant_method": "awq", "bits": 4, "group_size": GROUP}),
    "gptq": (_for_all(partial(gptq, 4, True)), _GPTQ | {"bits": 4, "desc_act": True}),
    "gptq 8": (_for_all(partial(gptq, 8, False)), _GPTQ | {"bits": 8}),
}


def write_pair(source, folder, name, skip="embed|vis|tower|connector|gate\\.|router", stacks=False):
    """Returns the quantised checkpoint and its twin. With `stacks`, experts stay in one tensor."""
    (write, config), stored, twin = FORMATS[name], {}, {}

    def add(path, weight):
        tensors, values = write(path, weight.float().contiguous())
        stored.update({f"{path}.{leaf}": tensor.contiguous() for leaf, tensor in tensors.items()})
        return values

    for key, tensor in load_file(source / "model.safetensors").items():
        path, _, leaf = key.rpartition(".")
        fits = tensor.ndim == 2 and not (tensor.shape[0] % 8 or tensor.shape[1] % GROUP)
        if leaf in ("gate_up_proj", "down_proj") and stacks:
            parts, values = zip(*(write(key, matrix.float()) for matrix in tensor), strict=True)
            for own in parts[0]:
                stored[key + own.removeprefix("weight")] = torch.stack([p[own] for p in parts])
            twin[key] = torch.stack(values)
        elif leaf in ("gate_up_proj", "down_proj"):
            names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            halves = [zip(names, matrix.chunk(len(names)), strict=True) for matrix in tensor]
            experts = [[add(f"{path}.{i}.{n}", m) for n, m in own] for i, own in enumerate(halves)]
            twin[key] = torch.stack(list(map(torch.cat, experts)))
        elif leaf == "weight" and fits and not re.search(skip, key):
            twin[key] = add(path, tensor)
        else:
            stored[key] = twin[key] = tensor
    packed, plain = folder / "packed", folder / "plain"
    for target, tensors in [(packed, stored), (plain, {k: t.float() for k, t in twin.items()})]:
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
        save_file(
            {k: t.contiguous().clone() for k, t in tensors.items()}, target / "model.safetensors"
        )
    if "quant_method" in config:
        stated = json.loads((packed / "config.json").read_text())
        (packed / "config.json").write_text(json.dumps(stated | {"quantization_config": config}))
    else:
        (packed / "hf_quant_config.json").write_text(json.dumps(config))
    return packed, plain


def edit(folder, change):
    """Lets `change` alter the checkpoint's dict of tensors."""
    tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder
