"""Compiles what the Triton backend launches, for a GPU that need not be here. Prints JSON.

A process of its own, because the interpreter replaces the kernels when they are defined.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from foveal.config.model import ARCHITECTURES, GatedDeltaNetConfig, ModelConfig, MoeConfig
from foveal.config.quantization import NVFP4, Scheme
from foveal.kernels import checks
from foveal.kernels.triton import TritonKernels, attention, delta, matmul, moe, pointwise
from foveal.kernels.triton.tiling import Gpu

TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
    int: "i32",
    float: "fp32",
}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "num_rotary_pairs",
)
HYBRID = {
    "architecture": ARCHITECTURES["qwen3_5_text"],
    "linear_attention": GatedDeltaNetConfig(16, 32, 128, 128, 4),
    "experts": MoeConfig(256, 8, 512, has_shared_expert=True),
}
GEMMA4 = {
    "architecture": ARCHITECTURES["gemma4_text"],
    "activation": "gelu_tanh",
    "num_kv_shared_layers": 1,
    "per_layer_input_size": 256,
}
MODELS = [  # SmolVLM2, Qwen2.5-VL, Gemma 3, Qwen3.5 and Gemma 4, with their encoders' heads
    (torch.float32, (960, 2560, 15, 5, 64, 32), {}, 80),
    (torch.float16, (3584, 18944, 28, 4, 128, 64), {}, 64),
    (torch.float32, (2560, 10240, 8, 4, 256, 128), {"activation": "gelu_tanh"}, 80),
    (torch.bfloat16, (4096, 12288, 16, 4, 256, 32), HYBRID, 72),
    (torch.bfloat16, (2816, 2112, 16, 2, 512, 256), GEMMA4, 72),
]
CAPABILITY = int(sys.argv[1])
built = {}


def compile_instead(kernel, *args, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values = dict(zip(kernel.arg_names, args, strict=False)) | named
    signature = {}
    constants = {}
    aligned = {}
    for i, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = TYPES[value.dtype]
            aligned[i,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = TYPES[type(value)]
            if type(value) is int and value % 16 == 0 and not parameter.do_not_specialize:
                aligned[i,] = [["tt.divisibility", 16]]
    key = f"{kernel.__module__}.{kernel.__name__} {set(signature.values())} {constants}"
    if key in built:
        return
    target = GPUTarget("cuda", CAPABILITY, 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        stack = int(re.search(r"STACK:(\d+)", subprocess.check_output(dump, text=True))[1])
    built[key] = {"shared": compiled.metadata.shared, "spilled": stack}


triton.JITFunction.run = compile_instead
Gpu.of = lambda _: Gpu(divmod(CAPABILITY, 10), 40)
for dtype, sizes, more, encoder_head_dim in MODELS:
    lacks_it = CAPABILITY < 80 and dtype == torch.bfloat16
    kernels = TritonKernels(torch.device("cpu"), torch.float16 if lacks_it else dtype)
    shape = ModelConfig(**dict(zip(SIZES, sizes, strict=True)), **more)
    list(checks.exercise_decoder(shape, 100, kernels))
    list(checks.exercise_encoder(encoder_head_dim, kernels))
kernels = TritonKernels(torch.device("cpu"), kernels.dtype, torch.float8_e4m3fn)
list(
    checks.exercise_decoder(
        ModelConfig(**dict(zip(SIZES, MODELS[1][1], strict=True))), 100, kernels
    )
)
for scheme in (Scheme("fp8", 128), Scheme("int4", 128, "float16", has_columns=True), NVFP4):
    list(
        checks.exercise_products(scheme, MoeConfig(8, 2, 16) if scheme == NVFP4 else None, kernels)
    )
defined = [
    f"{module.__name__}.{name}"
    for module in (attention, delta, matmul, moe, pointwise)
    for name, value in vars(module).items()
    if isinstance(value, triton.JITFunction)
    and value.__module__ == module.__name__
    and not name.startswith("_")
]
print(json.dumps({"built": built, "defined": defined}))
