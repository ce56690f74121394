"""Ask about an image from Python, with no server."""

from pathlib import Path

import foveal

with foveal.Model() as model:
    reply = model.describe(
        Path(__file__).with_name("cat.png"), "What animal is this?", detail="low"
    )
    print(reply.text.strip())
