"""Race OpenAI-compatible servers through the same workloads, taking turns.

    python -m benchmarks.race foveal=http://127.0.0.1:8000 peer=http://127.0.0.1:8080 [--first 2]

Every round has photos of 640x480 that no server has seen. It prints each workload's medians, and
in brackets how many times better the first server is.
"""

import argparse
import base64
import io
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from httpx_sse import connect_sse
from PIL import Image

SAMPLES = Path(__file__).parent.parent / "samples"
NUM_TOKENS = 64
SUBJECTS = ("centre", "edges", "colours", "texture", "shadows", "setting", "style", "details")

Message = dict[str, Any]


class Answer(NamedTuple):
    text: str
    times: list[float]  # from the request to each piece


class Peer:
    def __init__(self, url: str) -> None:
        self._client = httpx.Client(base_url=f"{url}/v1", timeout=900, trust_env=False)
        self._model = self._client.get("models").raise_for_status().json()["data"][0]["id"]

    def ask(self, chat: list[Message], num_tokens: int = 2) -> Answer:
        """Streams exactly `num_tokens` greedy tokens."""
        body = {"model": self._model, "messages": chat, "max_tokens": num_tokens, "stream": True}
        body |= {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
        body |= {"stream_options": {"include_usage": True}}
        started = time.perf_counter()
        text = ""
        times = []
        usage = {}
        with connect_sse(self._client, "POST", "chat/completions", json=body) as source:
            source.response.raise_for_status()
            for chunk in (event.json() for event in source.iter_sse() if event.data != "[DONE]"):
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    piece = choice["delta"].get("content") or ""
                    if piece or choice.get("finish_reason"):
                        text += piece
                        times.append(time.perf_counter() - started)
        if usage.get("completion_tokens") != num_tokens:
            sys.exit(f"{self._client.base_url} did not write {num_tokens} tokens: {usage}")
        return Answer(text, times)


def new_photo() -> Image.Image:
    path = random.choice(sorted([*SAMPLES.glob("*.png"), *SAMPLES.glob("*.jpg")]))
    pixels = np.array(Image.open(path).convert("RGB").resize((640, 480)))
    return Image.fromarray(pixels ^ np.random.default_rng().integers(0, 4, pixels.shape, np.uint8))


def about(photo: Image.Image, question: str = "Describe this image in detail.") -> Message:
    file = io.BytesIO()
    photo.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"role": "user", "content": parts}


class Round:
    """One server's turn. Each workload leans on what the earlier ones left in its caches."""

    def __init__(self, peer: Peer, photo: Image.Image, other: Image.Image) -> None:
        self._peer = peer
        self._photo = photo
        self._other = other
        self._question = about(photo)
        self._nonce = random.getrandbits(20)

    def first_token(self) -> float:
        self._answer = self._peer.ask([self._question], NUM_TOKENS)
        return self._answer.times[0]

    def decode(self) -> float:
        return (NUM_TOKENS - 1) / (self._answer.times[-1] - self._answer.times[0])

    def follow_up(self) -> float:
        said = {"role": "assistant", "content": self._answer.text.strip()}
        more = {"role": "user", "content": "What else is there?"}
        return self._peer.ask([self._question, said, more]).times[0]

    def eight_questions(self) -> float:
        chats = [[about(self._photo, f"Describe its {subject}.")] for subject in SUBJECTS]
        started = time.perf_counter()
        with ThreadPoolExecutor(len(chats)) as pool:
            list(pool.map(self._peer.ask, chats, [NUM_TOKENS] * len(chats)))
        return time.perf_counter() - started

    def new_system_prompt(self) -> float:
        system = {"role": "system", "content": f"You caption archive {self._nonce}."}
        return self._peer.ask([system, self._question]).times[0]

    def changed_corner(self) -> float:
        changed = self._photo.copy()
        changed.paste("blue", (570, 425, 620, 455))
        return self._peer.ask([about(changed)]).times[0]

    def longest_stall(self) -> float:
        story = {"role": "user", "content": f"Tell a long tale of ship {self._nonce}."}
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(self._peer.ask, [story], 200)
            time.sleep(0.3)
            self._peer.ask([about(self._other)])
        return max(later - earlier for earlier, later in pairwise(stream.result().times))


WORKLOADS = {
    "First token about a new photo, s": Round.first_token,
    "Decoding, tok/s": Round.decode,
    "First token of the next turn, s": Round.follow_up,
    "Eight questions at once, s": Round.eight_questions,
    "First token under a new system prompt, s": Round.new_system_prompt,
    "First token with one corner changed, s": Round.changed_corner,
    "Longest stall beside another's photo, s": Round.longest_stall,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.race", description=__doc__.split("\n")[0]
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first", type=int, metavar="N", help="run only the first N workloads")
    args = parser.parse_args()
    peers = {name: Peer(url) for name, _, url in (one.partition("=") for one in args.servers)}
    workloads = dict(list(WORKLOADS.items())[: args.first])
    rounds: dict[str, list[list[float]]] = {name: [] for name in peers}
    for peer in peers.values():
        peer.ask([{"role": "user", "content": "Say hello."}])
    for _ in range(args.rounds):
        photos = new_photo(), new_photo()
        for name, peer in peers.items():
            turn = Round(peer, *photos)
            rounds[name].append([workload(turn) for workload in workloads.values()])
            print(name, *(f"{figure:.2f}" for figure in rounds[name][-1]), file=sys.stderr)

    print("| Workload |", " | ".join(peers), "|\n| --- |" + " --- |" * len(peers))
    for i, title in enumerate(workloads):
        ours, *others = (statistics.median(one[i] for one in own) for own in rounds.values())
        ratios = [ours / other if title.endswith("tok/s") else other / ours for other in others]
        cells = (f"{other:.3g} ({ratio:.2f})" for other, ratio in zip(others, ratios, strict=True))
        print(f"| {title} |", " | ".join([f"{ours:.3g}", *cells]), "|")


if __name__ == "__main__":
    main()
