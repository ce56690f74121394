"""What the replies with vectors and scores share: their usage, and the encodings of a vector."""

import base64
from typing import Literal

import numpy as np
from typing_extensions import TypedDict

from foveal.protocol.pooling import Vectors
from foveal.service.trace import Trace

Encoding = Literal["float", "base64", "binary", "ubinary"]
Encoded = list[float] | list[int] | str


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


def usage_of(trace: Trace) -> PoolingUsage:
    return PoolingUsage(prompt_tokens=trace.prompt_tokens, total_tokens=trace.prompt_tokens)


def encode(vector: Vectors, encoding: Encoding, dtype: str = "<f4") -> Encoded:
    """Writes a vector. `dtype` is for base64, and the binary ones have a bit for each sign."""
    if encoding == "base64":
        return base64.b64encode(vector.astype(dtype).tobytes()).decode()
    if encoding == "float":
        return list(vector.tolist())
    offset = 128 if encoding == "binary" else 0
    return [byte - offset for byte in np.packbits(vector >= 0).tolist()]
