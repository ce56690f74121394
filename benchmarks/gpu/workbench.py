"""The sizes that the stages run at, and how they start, drive and compare engines."""

import gc
import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import qwen
from foveal import Sampling, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import load_hf_config
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest, Token
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.startup import start_engine
from foveal.models.loading.weights import RandomWeights
from foveal.protocol.prompt import Prompt

_TOLERANCE = 0.06  # of the best logit's lead over an even distribution


@dataclass
class Workbench:
    is_toy: bool
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _folder: Any = field(default_factory=tempfile.TemporaryDirectory)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def dtype(self) -> str:
        """The interpreter's products of bfloat16 are wrong, and a T4 has none."""
        has_bfloat16 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
        return "bfloat16" if has_bfloat16 else "float16"

    def size(self, real: Any, toy: Any) -> Any:
        return toy if self.is_toy else real

    def checkpoint(self, name: str, is_whole: bool = False) -> Checkpoint:
        """Returns a model of real widths, with a few layers unless it `is_whole`."""
        text = {} if is_whole else {"num_hidden_layers": 3}
        tower = {} if is_whole else {"depth": 3}
        if self.is_toy:
            linear = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
            linear |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
            text = qwen.NARROW_TEXT | linear | {"num_hidden_layers": 2, "vocab_size": 64}
            if name.endswith("A3B"):
                text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
            tower = qwen.NARROW_TOWER | {"depth": 2}
        return qwen.write_checkpoint(Path(self._folder.name, name), name, text, tower)

    def generic_checkpoint(self) -> Checkpoint:
        """Returns a GLM-4.6V of two layers, with a tokenizer and weights."""
        from tests.models.generic import catalogue, shrink

        config = catalogue.CHANGES["glm46v"]["config"]
        if not self.is_toy:
            text = {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 128}
            text |= {"rope_parameters": {"mrope_section": [16, 24, 24]}}
            tower = {"hidden_size": 1536, "num_heads": 12, "out_hidden_size": 2048}
            config = shrink.merge(config, {"text_config": text, "vision_config": tower})
        folder = shrink.build(Path(self._folder.name, "generic"), "glm46v", config)
        return Checkpoint.find(str(folder))

    def engine(self, checkpoint: Checkpoint, **settings: Any) -> EngineCore:
        gc.collect()  # the engine before this one
        torch.cuda.empty_cache()
        usual = {"load_format": "dummy", "kernels": "triton", "dtype": self.dtype}
        usual |= {"kv_cache_tokens": self.size(65536, 1024), "max_num_seqs": self.size(64, 4)}
        # A kernel that failed its start-up check would hide every fault in the later stages.
        with patch.object(ModelRunner, "_check_kernels"):
            engine, ready = start_engine(Settings(**usual | settings), checkpoint)
        self.summary = ready.summary
        return engine

    def mixed_prompts(self, checkpoint: Checkpoint) -> list[Prompt]:
        """A large image with ragged windows, a small one, and a long text."""
        patch = load_hf_config(checkpoint).vision_config.patch_size
        return [
            qwen.make_prompt(self.rng, 12, self.size((37, 42), (1, 5)), patch),
            qwen.make_prompt(self.rng, 1, (1, 2), patch),
            qwen.make_prompt(self.rng, self.size(5000, 18)),
        ]

    def transformers_model(self, checkpoint: Checkpoint) -> Any:
        """Returns transformers' model with the same random weights as an engine gets."""
        model = RandomWeights(load_hf_config(checkpoint), None).load().to(self.device)
        for weight in model.parameters():  # RoPE's buffers stay in float32
            weight.data = weight.data.to(getattr(torch, self.dtype))
        return model

    def transformers_inputs(self, rows: list[list[int]], prompts: list[Prompt]) -> dict[str, Any]:
        ids = torch.tensor(rows, device=self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        tiles = [placed.tile.inputs for prompt in prompts for placed in prompt.tiles]
        if tiles:
            pixels = torch.from_numpy(np.concatenate([tile["pixels"] for tile in tiles]))
            frames = torch.stack([pixels.to(self.device)] * 2, 2).flatten(1)
            inputs["pixel_values"] = (frames / 127.5 - 1).to(getattr(torch, self.dtype))
            inputs["image_grid_thw"] = ids.new_tensor([tile["grid"].tolist() for tile in tiles])
            inputs["mm_token_type_ids"] = (ids == qwen.IMAGE_TOKEN).int()
        return inputs


def generate(engine: EngineCore, prompts: list[Prompt], **sampling: Any) -> list[list[Token]]:
    answers: list[list[Token]] = [[] for _ in prompts]
    for number, prompt in enumerate(prompts):
        engine.add_request(EngineCoreRequest(number, prompt, Sampling(**sampling), seed="0"))
    while engine.has_work:
        for output in engine.step().outputs:
            if output.error:
                raise output.error
            answers[output.request_id] += output.tokens
    return answers


def compare(pairs: Iterable[tuple[Token, list[float]]], vocab_size: int) -> dict[str, Any]:
    """Raises unless each token's top log-probabilities are near those that it is paired with."""
    errors = [
        np.abs(np.array(token.top_logprobs)[:, 1] - expected).max()
        / (max(expected) + math.log(vocab_size))
        for token, expected in pairs
    ]
    if not np.max(errors) <= _TOLERANCE:
        raise ArithmeticError(f"the logits are {np.max(errors):.1%} off")
    return {"tokens_compared": len(errors), "largest_error": round(float(np.max(errors)), 4)}


def until_they_part(
    answers: list[list[Token]], others: list[list[Token]]
) -> Iterable[tuple[Token, list[float]]]:
    """Pairs two engines' tokens. Rounding may break a tie, after which they cannot be compared."""
    for answer, other in zip(answers, others, strict=True):
        for token, theirs in zip(answer, other, strict=True):
            yield token, [value for _, value in theirs.top_logprobs]
            if token.id != theirs.id:
                break
