"""Time a decode step of a mixture of experts against a dense model with the same active weights.

    python -m benchmarks.experts [--device cuda] [--quantization int8]

Both have random weights and the widths of Qwen3-VL-30B-A3B, in a few layers. Their vocabulary is
tiny, so that the output head, which is the same in both, hides nothing. They take turns.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from timeit import timeit

from benchmarks import qwen
from foveal import Sampling, Settings
from foveal.config.pretrained import silence_libraries
from foveal.engine.core import EngineCore
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.startup import start_engine
from foveal.protocol.prompt import Prompt

SHARED = {"num_hidden_layers": 3, "hidden_size": 2048, "num_key_value_heads": 4, "vocab_size": 1024}
MODELS = {
    "Qwen3-VL-30B-A3B": SHARED,
    "Qwen3-VL-8B": SHARED | {"intermediate_size": 8 * 768},  # eight experts' worth
}
NUM_ROUNDS = 21
NUM_STEPS = 10


def start_decoding(name: str, settings: Settings) -> EngineCore:
    with tempfile.TemporaryDirectory() as folder:
        tower = qwen.NARROW_TOWER | {"depth": 1}
        checkpoint = qwen.write_checkpoint(Path(folder), name, MODELS[name], tower)
        engine, ready = start_engine(settings, checkpoint)
    print(f"{name}: {ready.summary.splitlines()[0]}")
    # Sampling varies the tokens, and so the experts, which could otherwise stay in a CPU's cache.
    engine.add_request(EngineCoreRequest(0, Prompt((3, 4, 5)), Sampling(temperature=10)))
    timeit(engine.step, number=3)
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.experts", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantization")
    settings = Settings(load_format="dummy", kv_cache_tokens=1024, **vars(parser.parse_args()))
    silence_libraries()
    engines = [start_decoding(name, settings) for name in MODELS]
    rounds = [
        [timeit(engine.step, number=NUM_STEPS) for engine in engines] for _ in range(NUM_ROUNDS)
    ]
    sparse, dense = (1e3 * statistics.median(own) / NUM_STEPS for own in zip(*rounds, strict=True))
    print(f"A step: experts {sparse:.1f} ms, dense {dense:.1f} ms, {sparse / dense:.2f} times")


if __name__ == "__main__":
    main()
