"""The families that take no images. `foveal.config.model` says how their decoders differ."""

from foveal.processors.base import Family


class Llama(Family):
    title = "Llama, Mistral"
    model_types = ("llama", "mistral")
    template = "vicuna"


class Qwen(Family):
    title = "Qwen2, Qwen2.5, Qwen3"
    model_types = ("qwen2", "qwen3")
    template = "chatml"


class Glm(Family):
    title = "GLM-4"
    model_types = ("glm", "glm4")
    template = "glm"


class Gemma3Text(Family):
    title = "Gemma 3 (270M, 1B)"
    model_types = ("gemma3_text",)
    template = "gemma3"
