"""Lists the families that foveal's own decoder runs."""

from foveal.processors.base import Family
from foveal.processors.gemma3 import Gemma3
from foveal.processors.gemma4 import Gemma4
from foveal.processors.idefics3 import Idefics3
from foveal.processors.internvl import InternVL
from foveal.processors.llava import Llava
from foveal.processors.llava_next import LlavaNext, LlavaOnevision
from foveal.processors.qwen_vl import Glm4v, QwenVL
from foveal.processors.text_only import Gemma3Text, Glm, Llama, Qwen

FAMILIES: tuple[type[Family], ...] = (
    *(Idefics3, QwenVL, Gemma3, Gemma4, Glm4v, Llava, LlavaNext, LlavaOnevision, InternVL),
    *(Llama, Qwen, Glm, Gemma3Text),
)
