"""Train a tiny Qwen3.5 and its MTP head in plain torch, and count the drafts that foveal accepts.

    python -m benchmarks.drafters.trained [--device cuda]

A drafter that is wired wrongly still gives right answers, so only its acceptance shows the fault.
The two learn passages of the licence by heart, and the engine recites each from its first tokens.
The control gives the head zeros for its hidden states, which shows what a wrong wire would score.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.gpu.workbench import generate
from foveal import Settings
from foveal.config.checkpoint import Checkpoint
from foveal.config.pretrained import silence_libraries
from foveal.engine.core import EngineCore
from foveal.engine.scheduling.sequence import Sequence
from foveal.engine.scheduling.speculation import AcceptanceRate, Draft
from foveal.engine.startup import start_engine
from foveal.models.interfaces import InputBatch
from foveal.protocol.prompt import Prompt
from tests import zoo
from tests.drafters import PlainMtpHead

_NUM_PASSAGES = 16
_PASSAGE_TOKENS = 96
_PROMPT_TOKENS = 20
_NUM_DRAFTS = 3
_NUM_UPDATES = 200


def read_passages(folder: Path) -> Tensor:
    text = " ".join(Path(__file__).parents[2].joinpath("LICENSE").read_text().split())
    token_ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    return torch.tensor(token_ids[: _NUM_PASSAGES * _PASSAGE_TOKENS]).view(_NUM_PASSAGES, -1)


def compute_loss(model: Any, head: PlainMtpHead, passages: Tensor) -> Tensor:
    """Scores the next token by the model, and each after it by one more pass of the head."""
    embeds = model.get_input_embeddings()(passages)
    hidden_states = model.get_decoder()(inputs_embeds=embeds, use_cache=False)[0][:, :-1]
    loss = F.cross_entropy(model.lm_head(hidden_states).mT, passages[:, 1:])
    for depth in range(1, _NUM_DRAFTS + 1):
        hidden_states = head(embeds[:, depth:-1], hidden_states[:, :-1])
        loss += F.cross_entropy(model.lm_head(hidden_states).mT, passages[:, depth + 1 :])
    return loss


def train(folder: Path, passages: Tensor) -> None:
    """Replaces a checkpoint's random weights with trained ones, and adds the head."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    head = PlainMtpHead(config.text_config)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], lr=3e-3)
    for _ in range(_NUM_UPDATES):
        optimizer.zero_grad()
        compute_loss(model, head, passages).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    model.bfloat16().save_pretrained(folder)
    head.add_to(folder)


def recite(engine: EngineCore, passages: Tensor) -> dict[str, float]:
    """Answers each passage alone, with three of the head's drafts in every step and no n-grams."""
    counts: Counter[str] = Counter()

    def record(_: AcceptanceRate, num_proposed: int, num_accepted: int) -> None:
        counts.update(steps=1, proposed=num_proposed, accepted=num_accepted)

    with (
        patch.object(AcceptanceRate, "estimate_chances", lambda _, length: (9.0,) * length),
        patch.object(AcceptanceRate, "record", record),
        patch.object(Sequence, "find_ngram_draft", lambda *_: Draft((), ())),
    ):
        for passage in passages.tolist():
            prompt = Prompt(tuple(passage[:_PROMPT_TOKENS]))
            rest = passage[_PROMPT_TOKENS:]
            (answer,) = generate(engine, [prompt], max_tokens=len(rest), temperature=0)
            counts.update(recited=int([token.id for token in answer] == rest))
    return {
        "accepted": round(counts["accepted"] / counts["proposed"], 3),
        "tokens_per_step": round(1 + counts["accepted"] / counts["steps"], 2),
        "passages_recited": counts["recited"] / len(passages),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    silence_libraries()
    with tempfile.TemporaryDirectory() as temporary:
        folder = zoo.BUILDERS["qwen3_5"](Path(temporary))
        passages = read_passages(folder)
        train(folder, passages)
        config = {"method": "mtp", "num_speculative_tokens": _NUM_DRAFTS}
        settings = Settings(device=args.device, kv_cache_tokens=1024, speculative_config=config)
        engine, _ = start_engine(settings, Checkpoint.find(str(folder)))
    print(json.dumps({"head": recite(engine, passages)}))
    with patch.object(InputBatch, "hidden_states_or_zeros", lambda _, embeds: 0 * embeds):
        print(json.dumps({"control": recite(engine, passages)}))


if __name__ == "__main__":
    main()
