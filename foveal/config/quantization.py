"""Reads how a checkpoint says that it is quantised, and refuses what foveal cannot load."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, NoReturn

from foveal.config.checkpoint import DOWNLOAD_INSTEAD, Checkpoint
from foveal.config.files import merged
from foveal.errors import ConfigError, brief

WeightFormat = Literal["int8", "fp8", "int4", "fp4"]
BITS: dict[WeightFormat, int] = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4}


class Scheme(NamedTuple):
    """How a weight is packed. It decides the weight's size, and which kernel is compiled."""

    format: WeightFormat
    group_size: int = 0  # inputs that share a scale; 0 for all of an output's
    scale_dtype: str = "float32"
    has_columns: bool = False  # the inputs are stored in another order, as with GPTQ's act-order
    is_rotated: bool = False

    def count_bytes(self, num_outputs: int, num_inputs: int) -> int:
        num_groups = -(-num_inputs // (self.group_size or num_inputs))
        per_group = {"float32": 4, "float8_e4m3fn": 1}.get(self.scale_dtype, 2)
        if self.has_zeros:
            per_group += 1
        return num_outputs * (num_inputs * BITS[self.format] // 8 + num_groups * per_group)

    @property
    def has_zeros(self) -> bool:
        return self.format.startswith("int")

    @property
    def title(self) -> str:
        return "NVFP4" if self.format == "fp4" else self.format


Rules = list[tuple[str, Scheme | None]]

NVFP4 = Scheme("fp4", 16, "float8_e4m3fn")
# What `--quantization` makes of a dense checkpoint.
AT_LOAD = {
    "int8": Scheme("int8", 256, "bfloat16", is_rotated=True),
    "int4": Scheme("int4", 64, "bfloat16", is_rotated=True),
    "fp8": Scheme("fp8"),
}
_MODELOPT = {
    "FP8": Scheme("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8"),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
# The tools that may keep their config in a file of its own.
_CONFIG_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
_DENSE_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's quantisation config. The tensors decide which modules are read as packed."""

    method: str
    rules: tuple[tuple[str, Scheme | None], ...]  # patterns of modules; the first match counts
    block_size: tuple[int, int] | None = None  # the outputs and inputs that share one FP8 scale
    zeros_are_one_low: bool = False  # as in GPTQ's first checkpoint format

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self.rules if scheme}

    def scheme_of(self, module: str) -> Scheme | None:
        """Returns what the config says of a linear layer, for weights that are made up."""
        return next((scheme for pattern, scheme in self.rules if _matches(pattern, module)), None)


def _matches(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], module))
    return pattern == "Linear" or fnmatchcase(f".{module}.", f"*.{pattern}.*")


def read_quantization(
    checkpoint: Checkpoint, asked: str | None = None
) -> QuantizationConfig | None:
    """Returns None for a dense checkpoint. `asked` is `--quantization`, which has to agree."""
    name = checkpoint.name
    try:
        config = _read(checkpoint)
    except _UnreadableError as what:
        raise ConfigError(
            f"{name} is quantised with {what}, which foveal does not read; {DOWNLOAD_INSTEAD}."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The quantisation config of {name} is not valid ({brief(error)}); download the "
            "checkpoint again."
        ) from error
    if not config:
        if asked and asked not in AT_LOAD:
            raise ConfigError(
                f"--quantization {asked} needs a checkpoint in that format, and {name} is not "
                f"quantised; leave it out, or use one of {', '.join(AT_LOAD)}."
            )
        return None
    if checkpoint.adapter:
        raise ConfigError(
            f"The adapter {checkpoint.adapter.name} cannot be merged into {name}, which is "
            "quantised; name the original model in its base_model_name_or_path, or serve the "
            "quantised one with the adapter in --lora-modules."
        )
    formats = {scheme.format for scheme in config.schemes}
    if asked and asked.partition("_")[0] != config.method and {asked} != formats:
        raise ConfigError(
            f"--quantization {asked} does not match {name}, which is already quantised with "
            f"{config.method}; leave it out."
        )
    return config


class _UnreadableError(Exception):
    """Names a format that is not read."""


def _refuse(what: str) -> NoReturn:
    raise _UnreadableError(what)


def _read(checkpoint: Checkpoint) -> QuantizationConfig | None:
    config = merged(checkpoint.read_json("config.json"), checkpoint.hf_overrides)
    levels = [config] + [value for value in config.values() if isinstance(value, dict)]
    names = ("quantization_config", "compression_config")
    options: Any = next((level[name] for level in levels for name in names if level.get(name)), {})
    if "quant_library" in options:  # as ModelOpt once wrote it
        options = {"quant_method": options["quant_library"]} | options
    if "bits" in (config.get("quantization") or {}) and "quant_method" not in options:
        _refuse("MLX, for Apple's chips")
    for file, default in _CONFIG_FILES.items():
        if not options:
            entries = checkpoint.read_json(file)
            options = {"quant_method": default} | entries if entries else {}
    if not options:
        return None
    options = options | options.get("quantization", {})  # ModelOpt's own file has one more level
    is_bitsandbytes = options.get("load_in_4bit") or options.get("load_in_8bit")
    if is_bitsandbytes:
        _refuse("bitsandbytes")
    if not options.keys() & {"quant_method", "quant_algo"}:
        _refuse("a method that its config does not name")
    method = str(options.get("quant_method", "modelopt")).lower()
    if method not in _READERS:
        _refuse(method)
    dense: Rules = [(pattern, None) for name in _DENSE_LISTS for pattern in options.get(name) or ()]
    return _READERS[method](options, dense)


def _read_fp8(options: dict[str, Any], dense: Rules) -> QuantizationConfig:
    kind = options.get("fmt") or "e4m3"
    if kind != "e4m3":
        _refuse(f"FP8 of type {kind}")
    block = _block_size(options.get("weight_block_size"))
    scheme = Scheme("fp8", block[1] if block else 0)
    return QuantizationConfig("fp8", (*dense, ("lm_head", None), ("Linear", scheme)), block)


def _read_awq(options: dict[str, Any], dense: Rules) -> QuantizationConfig:
    bits = options.get("bits", 4)
    version = options.get("version") or options.get("format") or "gemm"
    if bits != 4 or version.lower() != "gemm":
        _refuse(f"AWQ's {bits}-bit {version} layout")
    scheme = Scheme("int4", max(0, options.get("group_size", 128)), "float16")
    return QuantizationConfig("awq", (*dense, ("lm_head", None), ("Linear", scheme)))


def _read_gptq(options: dict[str, Any], dense: Rules) -> QuantizationConfig:
    bits = options["bits"]
    layout = options.get("checkpoint_format") or options.get("format") or "gptq"
    if options.get("is_marlin_format"):
        layout = "marlin"
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ's {bits}-bit {layout} layout")
    if options.get("rotation"):
        _refuse(f"GPTQ's {options['rotation']} rotation")
    group_size = max(0, options.get("group_size", 128))
    has_columns = bool(options.get("desc_act"))
    scheme = Scheme("int4" if bits == 4 else "int8", group_size, "float16", has_columns)
    dense += [(f"re:{key[2:]}", None) for key in options.get("dynamic") or () if key[:2] == "-:"]
    head = ("lm_head", scheme if options.get("lm_head") else None)
    rules = (*dense, head, ("Linear", scheme))
    return QuantizationConfig("gptq", rules, zeros_are_one_low=layout == "gptq")


def _read_compressed_tensors(options: dict[str, Any], dense: Rules) -> QuantizationConfig:
    if options.get("transform_config"):
        _refuse("compressed-tensors' transforms")
    sparsity = (options.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        _refuse(f"compressed-tensors' {sparsity} layout")
    rules = dense
    blocks = set()
    for group in (options.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        kind = f"{weights.get('type', 'int').replace('float', 'fp')}{weights.get('num_bits', 8)}"
        group_size = max(0, weights.get("group_size") or 0)
        is_float = kind.startswith("fp")
        if kind not in BITS or (is_float and group_size == 32):
            _refuse(f"MX{kind.upper()} weights" if is_float else f"{kind.upper()} weights")
        block = _block_size(weights.get("block_structure"))
        if block:
            blocks.add(block)
        scheme = Scheme(kind, block[1] if block else group_size, "bfloat16")
        rules += [(target, NVFP4 if kind == "fp4" else scheme) for target in group["targets"]]
    if len(blocks) > 1:
        _refuse("blocks of several sizes")
    rules.sort(key=lambda rule: rule[0] == "Linear")
    return QuantizationConfig("compressed-tensors", tuple(rules), next(iter(blocks), None))


def _read_modelopt(options: dict[str, Any], dense: Rules) -> QuantizationConfig:
    if "quant_algo" not in options:
        _refuse("a ModelOpt algorithm that its config does not name")
    layers = options["quantized_layers"] if options["quant_algo"] == "MIXED_PRECISION" else None
    rules = dense
    for pattern, layer in (layers or {"Linear": options}).items():
        algorithm = (layer["quant_algo"] or "").upper()
        if algorithm and algorithm not in _MODELOPT:
            _refuse(f"ModelOpt's {algorithm}")
        rules.append((pattern, _MODELOPT.get(algorithm)))
    return QuantizationConfig("modelopt", tuple(rules))


def _block_size(value: str | list[int] | None) -> tuple[int, int] | None:
    if not value:
        return None
    num_outputs, num_inputs = map(int, value.split("x") if isinstance(value, str) else value)
    if min(num_outputs, num_inputs) < 1:
        raise ValueError(f"a block of {value}")
    return num_outputs, num_inputs


_READERS = {
    "fp8": _read_fp8,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
}
