"""Compiles what the Triton backend launches, for a GPU that need not be here. Prints JSON.

    compile_triton.py CAPABILITY checks    # all that the start-up checks launch
    compile_triton.py CAPABILITY loops     # Qwen3-VL-8B's products and attention, by name

A process of its own, because the interpreter replaces the kernels when they are defined. Launches
go through Triton's own binder, so a kernel is specialised just as on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from math import prod

import torch
import triton

from foveal.config.cache import AttentionSpec
from foveal.config.model import ARCHITECTURES, GatedDeltaNetConfig, ModelConfig, MoeConfig
from foveal.config.quantization import AT_LOAD, NVFP4, Scheme
from foveal.kernels import checks
from foveal.kernels.quantization import quantize
from foveal.kernels.reference import AttentionMetadata
from foveal.kernels.segments import Segments
from foveal.kernels.triton import TritonKernels, attention, delta, lora, matmul, moe, pointwise
from foveal.kernels.triton.tiling import Gpu
from foveal.kernels.weights import select_outputs
from tests.pretend_gpu.launches import Driver

CPU = torch.device("cpu")
NUM_MULTIPROCESSORS = 132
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
PACKED = {
    "fp8": Scheme("fp8"),
    "fp8 in blocks": Scheme("fp8", 128),
    "int4": Scheme("int4", 128, "float16"),
    "int8": AT_LOAD["int8"],
}


class Compiler:
    """Compiles in place of each launch, and notes what that took."""

    def __init__(self, capability):
        self.launches = []
        self._reports = {}
        compile_only = triton.JITFunction.run

        def run(kernel, *args, grid, warmup, **named):
            compiled = compile_only(kernel, *args, grid=grid, warmup=True, **named)
            if compiled.hash not in self._reports:
                self._reports[compiled.hash] = describe(compiled)
            constants = {name: value for name, value in named.items() if name.isupper()}
            self.launches.append(
                {"kernel": f"{kernel.__module__}.{kernel.__name__}", "programs": prod(grid)}
                | {"constants": constants, **self._reports[compiled.hash]}
            )

        triton.JITFunction.run = run
        triton.runtime.driver.set_active(Driver(capability))
        Gpu.of = lambda _: Gpu(capability, NUM_MULTIPROCESSORS)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        if sys.argv[2] == "loops":
            dump.insert(1, "-sass")
        text = subprocess.check_output(dump, text=True, stderr=subprocess.DEVNULL)
    return {
        "shared": compiled.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", text)[1]),
        "threads": 32 * compiled.metadata.num_warps,
        "loop": count_inner_loop(text),
    }


def count_inner_loop(listing):
    """Counts by name the instructions of the shortest loop that uses the tensor cores."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);"
    code = [(int(at, 16), name, rest) for at, name, rest in re.findall(pattern, listing)]
    loops = []
    for end, name, rest in code:
        if name == "BRA":
            start = int(rest.rpartition("0x")[2], 16)
            loops.append([name for at, name, _ in code if start <= at <= end])
    multiplying = [loop for loop in loops if any("MMA" in name for name in loop)]
    return Counter(min(multiplying, key=len, default=[]))


def compile_checks(compiler, capability):
    for dtype, sizes, more, encoder_head_dim in MODELS:
        lacks_it = capability < (8, 0) and dtype == torch.bfloat16
        kernels = TritonKernels(CPU, torch.float16 if lacks_it else dtype)
        shape = ModelConfig(**dict(zip(SIZES, sizes, strict=True)), **more)
        list(checks.exercise_decoder(shape, 100, kernels))
        list(checks.exercise_encoder(encoder_head_dim, kernels))
    for dtype in (torch.float32, kernels.dtype):
        list(checks.exercise_lora(4, 16, TritonKernels(CPU, dtype)))
    kernels = TritonKernels(CPU, kernels.dtype, torch.float8_e4m3fn)
    shape = ModelConfig(**dict(zip(SIZES, MODELS[1][1], strict=True)))
    list(checks.exercise_decoder(shape, 100, kernels))
    for scheme in (Scheme("fp8", 128), Scheme("int4", 128, "float16", has_columns=True), NVFP4):
        experts = MoeConfig(8, 2, 16) if scheme == NVFP4 else None
        list(checks.exercise_products(scheme, experts, kernels))
    defined = [
        f"{module.__name__}.{name}"
        for module in (attention, delta, lora, matmul, moe, pointwise)
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]
    return {"launches": compiler.launches, "defined": defined}


def compile_loops(compiler, capability):
    """Returns the first launch of each case."""
    found = {}

    def note(case, operation, *operands):
        compiler.launches.clear()
        operation(*operands)
        found[case] = compiler.launches[0]

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    kernels = TritonKernels(CPU, torch.bfloat16)
    for name, scheme in PACKED.items():
        one_output = quantize(torch.randn(1, 4096), scheme)
        o_proj = kernels.linear(select_outputs(one_output, torch.zeros(4096, dtype=torch.int64)))
        for num_rows in (1, 32, 128):
            note(f"{name} for {num_rows}", o_proj, empty(num_rows, 4096))
    metadata = AttentionMetadata.causal([(5, 1)] * 128, [[0] * 16] * 128, CPU)
    for name, dtype in {"bfloat16": None, "fp8": torch.float8_e4m3fn}.items():
        kernels = TritonKernels(CPU, torch.bfloat16, dtype)
        cache = kernels.allocate_kv_cache(AttentionSpec(8, 128), 1)
        note(
            f"a cache of {name}", kernels.paged_attention, empty(128, 32, 128), cache, metadata, 0.1
        )
    patches = Segments.of([4096], CPU)
    for dim in (72, 128):
        qkv = empty(4096, 3, 16, dim).unbind(1)
        note(f"heads of {dim}", kernels.encoder_attention, *qkv, patches, patches, 0.1)
    return found


if __name__ == "__main__":
    capability = divmod(int(sys.argv[1]), 10)
    work = {"checks": compile_checks, "loops": compile_loops}[sys.argv[2]]
    print(json.dumps(work(Compiler(capability), capability)))
