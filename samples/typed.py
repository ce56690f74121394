"""Read a PDF or an image into a pydantic class (pip install openai).

python samples/typed.py [FILE]
"""

import base64
import datetime
import os
import sys
from pathlib import Path

from openai import OpenAI
from pydantic import BaseModel, Field


class Receipt(BaseModel):
    shop_name: str = Field(max_length=40)
    date: datetime.date
    total: float = Field(ge=0)


path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("receipt.pdf")
client = OpenAI(
    base_url=os.environ.get("FOVEAL_URL", "http://127.0.0.1:8000") + "/v1",
    api_key=os.environ.get("FOVEAL_API_KEY") or "none",
)
data = "data:application/pdf;base64," + base64.b64encode(path.read_bytes()).decode()
content = [
    {"type": "file", "file": {"file_data": data, "detail": "low"}},
    {"type": "text", "text": "Read this receipt."},
]
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    response_format=Receipt,
    max_tokens=200,
)
print(repr(reply.choices[0].message.parsed))
