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

from foveal.kernels import selection
from foveal.kernels.triton import TritonKernels, attention, pointwise

TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    int: "i32",
    float: "fp32",
}
MODELS = [
    (torch.bfloat16, (9, 3, 64), (576, 1536)),
    (torch.bfloat16, (28, 4, 128), (3584, 18944)),
    (torch.float16, (8, 4, 256), (2560, 10240)),
    (torch.float32, (15, 5, 64), (960, 2560)),
]
built = {}


def compile_instead(kernel, *args, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values = dict(zip(kernel.arg_names, args, strict=False)) | named
    signature, constants, aligned = {}, {}, {}
    for i, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = TYPES[value.dtype]
            aligned[i,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = TYPES[type(value)]
    key = f"{kernel.__name__} {next(iter(signature.values()))} {constants}"
    if key in built:
        return
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        stack = int(re.search(r"STACK:(\d+)", subprocess.check_output(dump, text=True))[1])
    built[key] = {"shared": compiled.metadata.shared, "spilled": stack}


triton.JITFunction.run = compile_instead
for dtype, heads, widths in MODELS:
    list(selection._exercise(TritonKernels(torch.device("cpu"), dtype), heads, widths))
defined = [
    name
    for name, value in (vars(attention) | vars(pointwise)).items()
    if isinstance(value, triton.JITFunction) and not name.startswith("_")
]
print(json.dumps({"built": built, "defined": defined}))
