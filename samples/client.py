"""Stream an answer about a picture through the official client (pip install openai).

python samples/client.py [IMAGE] [QUESTION]
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("cat.png")
question = sys.argv[2] if len(sys.argv) > 2 else "Describe this image in one sentence."

client = OpenAI(
    base_url=os.environ.get("FOVEAL_URL", "http://127.0.0.1:8000") + "/v1",
    api_key=os.environ.get("FOVEAL_API_KEY") or "none",
)
# foveal reads the format from the bytes, so the type need not be right.
url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
    {"type": "text", "text": question},
]
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    max_tokens=100,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
