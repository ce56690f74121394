"""Drives an engine step by step, and asks transformers the same question."""

import asyncio
import base64
import io
import itertools
import math
import warnings
from contextlib import aclosing, nullcontext
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from foveal import Sampling, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.messages import EngineCoreRequest, SchedulerStats
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.fairness import FairShare
from foveal.engine.startup import start_engine
from foveal.mm.decoder_pool import DecoderPool
from foveal.protocol.openai.messages import read_chat
from foveal.service.input_processor import InputProcessor
from foveal.service.trace import Trace

_ids = itertools.count()
_checked = set()  # the same kernels need not pass the same start-up check twice


def make_engine(folder, **settings):
    usual = {"model": folder, "device": "cpu", "kv_cache_tokens": 2048}
    key = (str(folder), *map(settings.get, ("kernels", "dtype", "quantization", "kv_cache_dtype")))
    with patch.object(ModelRunner, "_check_kernels") if key in _checked else nullcontext():
        settings = Settings(**usual | settings)
        engine, _ = start_engine(settings, Checkpoint.of(settings))
    assert "failed" not in (engine.runner.warning or "")
    _checked.add(key)
    # The steps then do not depend on the clock.
    fair_share = engine.scheduler.fair_share
    fair_share.charge = lambda plan, _: FairShare.charge(fair_share, plan, 1)
    if engine.runner.encoder_runner:
        engine.runner.encoder_runner.slicer.seconds = math.inf
    return engine


@cache
class _LastingDecoders(DecoderPool):
    """One pool for every call of `make_prompts`, as its process takes a while to start."""

    def warm(self):
        pass

    def close(self):
        pass


@patch("foveal.service.resources.DecoderPool", _LastingDecoders)
def make_prompts(processor, *chats, max_model_len=100_000, **fields):
    async def build():
        async with aclosing(InputProcessor(Settings(), processor)) as inputs:
            parsed = [read_chat({"messages": chat} | fields) for chat in chats]
            prompts = []
            for chat in parsed:
                prepared = await inputs.prepare(chat, lambda _: None, Trace())
                prompts += await inputs.build_prompts(prepared, max_model_len, Trace())
            return prompts

    return asyncio.run(build())


class Run:
    """Prompts given to an engine together, and each one's outputs."""

    def __init__(self, engine, prompts, prediction=(), **sampling):
        sampling = Sampling(**{"max_tokens": 10, "logprobs": True, "top_logprobs": 5} | sampling)
        requests = [
            EngineCoreRequest(next(_ids), prompt, sampling, seed="7", prediction=prediction)
            for prompt in prompts
        ]
        outputs, self.stats, self.num_steps = [], SchedulerStats(), 0
        for request in requests:
            engine.add_request(request)
        while engine.has_work:
            report = engine.step()
            outputs += report.outputs
            self.num_steps += 1
            for name, count in vars(report.stats).items():
                vars(self.stats)[name] += count
        assert report.kv_cache_usage == 0
        self.outputs = [[d for d in outputs if d.request_id == r.id] for r in requests]
        self.tokens = [[token for d in own for token in d.tokens] for own in self.outputs]


def assert_same(tokens, expected, tolerance=2e-4):
    assert tokens
    assert [token.id for token in tokens] == [token.id for token in expected]
    for ours, theirs in zip(tokens, expected, strict=True):
        values = [[value for _, value in token.top_logprobs] for token in (ours, theirs)]
        assert values[0] == pytest.approx(values[1], abs=tolerance)


def assert_all_same(run, plain, tolerance=2e-4):
    for tokens, expected in zip(run.tokens, plain, strict=True):
        assert_same(tokens, expected[: len(tokens)], tolerance)


def _use_googles_masks():
    """Gives Gemma 4 12B the masks of transformers' static cache, which are Google's own.

    Its plain forward pass also lets an image attend both ways in the full layers.
    """
    from transformers.models.gemma4_unified import modeling_gemma4_unified as modeling

    def create_masks(block_sequence_ids=None, **options):
        if block_sequence_ids is None:
            return transformers.masking_utils.create_masks_for_generate(**options)
        return modeling.create_masks_for_vision_model(
            block_sequence_ids=block_sequence_ids, **options
        )

    modeling.create_masks_for_generate = create_masks


class Reference:
    """transformers' own processor and `generate`, in float32."""

    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.sees = hasattr(self.processor, "image_processor")
        kind = "ImageTextToText" if self.sees else "CausalLM"
        self.model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            folder, dtype=torch.float32
        )
        if self.model.config.model_type == "gemma4_unified":
            _use_googles_masks()

    def inputs(self, messages, **options):
        # GLM-4.1V's processor hands NumPy a tensor in a way that is deprecated.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self._inputs(messages, **options)

    def _inputs(self, messages, **options):
        def plain(part):
            if part["type"] == "text":
                return part
            data = base64.b64decode(part[part["type"]]["url"].partition(",")[2])
            if part["type"] == "video_url":
                import av

                with av.open(io.BytesIO(data)) as container:
                    frames = [f.to_ndarray(format="rgb24") for f in container.decode(video=0)]
                    fps = float(container.streams.video[0].average_rate)
                facts = {"total_num_frames": len(frames), "fps": fps, "duration": len(frames) / fps}
                options.update(video_metadata=[facts], do_sample_frames=True)
                return {"type": "video", "video": np.stack(frames)}
            return {"type": "image", "image": Image.open(io.BytesIO(data))}

        def content(parts):
            return parts if isinstance(parts, str) else [plain(part) for part in parts]

        return self.processor.apply_chat_template(
            [message | {"content": content(message["content"])} for message in messages],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **{"processor_kwargs": options} if options else {},
        )

    def generate(self, inputs, max_tokens, **options):
        """The tokens, and every step's log-probabilities."""
        run = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return run.sequences[0, -max_tokens:].tolist(), torch.cat(run.logits).log_softmax(-1)

    def check(self, tokens, inputs, tolerance=2e-4):
        assert_generated(tokens, *self.generate(inputs, len(tokens)), tolerance)


def assert_generated(tokens, ids, logprobs, tolerance):
    assert [token.id for token in tokens] == ids
    for token, expected in zip(tokens, logprobs, strict=True):
        top_ids, values = zip(*token.top_logprobs, strict=True)
        assert values == pytest.approx(expected[list(top_ids)].tolist(), abs=tolerance)
