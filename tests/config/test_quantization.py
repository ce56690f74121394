import json

import pytest

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.config.quantization import NVFP4, Scheme, read_quantization

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["in_proj_b"]}


def read(folder, asked=None, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_quantization(Checkpoint.find(str(folder)), asked)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4}, "does not name"),
        (AWQ | {"version": "GEMV"}, "GEMV"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(num_bits=4, type="float", group_size=32), "MXFP4"),
        (compressed(num_bits=3, type="int"), "INT3"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": 1}}, "transforms"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, stated, name):
    with pytest.raises(ConfigError, match=f"{name}.* download the original"):
        read(tmp_path, text_config={"quantization_config": stated})


def test_mlx_is_refused_by_name(tmp_path):
    stated = {"bits": 4, "group_size": 64}
    with pytest.raises(ConfigError, match=r"MLX.* download the original"):
        read(tmp_path, quantization=stated, quantization_config=stated)


@pytest.mark.parametrize("given", ["", "model-Q4_K_M.GGUF"])
@pytest.mark.parametrize("has_config", [False, True])
def test_gguf_is_refused_by_name(tmp_path, given, has_config):
    (tmp_path / "model-Q4_K_M.GGUF").touch()
    if has_config:
        (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"GGUF, llama.cpp's .* download the original"):
        Checkpoint.find(str(tmp_path / given))


@pytest.mark.parametrize("stated", ["awq", {"quant_method": "gptq"}, AWQ | {"group_size": "big"}])
def test_a_broken_config_is_an_error(tmp_path, stated):
    with pytest.raises(ConfigError, match=r"quantisation config .* is not valid"):
        read(tmp_path, quantization_config=stated)


def test_the_flag_has_to_agree_with_the_checkpoint(tmp_path):
    for name in ("awq", "awq_marlin", "int4"):
        assert read(tmp_path, Settings(quantization=name).quantization, quantization_config=AWQ)
    with pytest.raises(ConfigError, match="already quantised with awq"):
        read(tmp_path, "fp8", quantization_config=AWQ)
    with pytest.raises(ConfigError, match="is not quantised"):
        read(tmp_path, "gptq")
    with pytest.raises(ConfigError, match="must be int8, int4, fp8"):
        Settings(quantization="gguf")


def test_hf_overrides_reach_the_quantisation_config(tmp_path):
    read(tmp_path, quantization_config=AWQ)
    overrides = {"quantization_config": {"group_size": 32}}
    checkpoint = Checkpoint.of(Settings(model=str(tmp_path), hf_overrides=overrides))
    assert read_quantization(checkpoint).schemes == {Scheme("int4", 32, "float16")}


def test_each_spelling_of_the_modules_left_dense(tmp_path):
    config = read(tmp_path, quantization_config=AWQ)
    assert config.scheme_of("model.layers.0.in_proj_b") is config.scheme_of("lm_head") is None
    assert config.scheme_of("model.layers.0.in_proj_ba") == Scheme("int4", 128, "float16")
    ignore = ["model.layers.1.self_attn*", "re:.*mlp.gate$"]
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignore}
    names = "1.self_attn.q_proj", "1.mlp.gate", "11.self_attn.q_proj", "1.mlp.gate_proj"
    config = read(tmp_path, quantization_config=stated)
    assert [config.scheme_of(f"model.layers.{n}") for n in names] == [None, None, NVFP4, NVFP4]
