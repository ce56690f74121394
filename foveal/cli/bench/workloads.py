"""Makes the requests to send, from a file or about generated images."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.cli.jsonl import read_jsonl
from foveal.errors import ConfigError

Body = dict[str, Any]


def read_requests(path: Path) -> list[Body]:
    """Reads a chat request from each line, bare or as the `body` of OpenAI's batch format."""
    bodies = []
    for number, request in read_jsonl(path, "--requests"):
        body = request.get("body", request) if isinstance(request, dict) else None
        if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
            raise ConfigError(
                f"Line {number} of {path} is not a chat request; put one JSON object with "
                "messages on each line."
            )
        bodies.append(body)
    if not bodies:
        raise ConfigError(f"{path} has no requests; put one on each line.")
    return bodies


def new_question(image_size: tuple[int, int], prompt: str, detail: str, max_tokens: int) -> Body:
    """Returns a request about an image that no cache has seen, with an answer of full length."""
    coarse = np.random.default_rng().integers(0, 256, (12, 16, 3), np.uint8)
    image = Image.fromarray(coarse).resize(image_size, Image.Resampling.BICUBIC)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": detail}},
        {"type": "text", "text": prompt},
    ]
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def count_images(body: Body) -> int:
    contents = [message.get("content") for message in body["messages"] if isinstance(message, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return sum(isinstance(part, dict) and part.get("type") == "image_url" for part in parts)
