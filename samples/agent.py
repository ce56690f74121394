"""A screenshot agent's loop, on a make-believe screen (pip install openai pillow).

python samples/agent.py
"""

import base64
import io
import json
import os

from openai import OpenAI
from PIL import Image, ImageDraw

PRESS = {
    "type": "function",
    "name": "press",
    "description": "Press the button on the screen.",
    "parameters": {
        "type": "object",
        "properties": {"label": {"enum": ["Start", "Next", "Finish"]}},
        "required": ["label"],
    },
}


def screenshot(label: str) -> dict[str, str]:
    screen = Image.new("RGB", (512, 320), "white")
    draw = ImageDraw.Draw(screen)
    draw.rounded_rectangle((126, 110, 386, 210), 16, "navy")
    draw.text((256, 160), label, "white", anchor="mm", font_size=56)
    buffer = io.BytesIO()
    screen.save(buffer, "PNG")
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"type": "input_image", "image_url": url, "detail": "low"}


client = OpenAI(
    base_url=os.environ.get("FOVEAL_URL", "http://127.0.0.1:8000") + "/v1",
    api_key=os.environ.get("FOVEAL_API_KEY") or "none",
)
model = client.models.list().data[0].id
screens = ["Start", "Next", "Finish"]
task = {"type": "input_text", "text": "Press the button that you see."}
history: list = [{"role": "user", "content": [screenshot(screens[0]), task]}]

for _ in range(5):
    response = client.responses.create(
        model=model, input=history, tools=[PRESS], tool_choice="required", parallel_tool_calls=False
    )
    call = response.output[-1]
    label = json.loads(call.arguments)["label"]
    usage = response.usage
    cached = usage.input_tokens_details.cached_tokens
    print(f"Sees {screens[0]}, presses {label} ({cached} of {usage.input_tokens} tokens cached)")
    if label == screens[0]:
        screens.pop(0)
    if not screens:
        break
    seen = [screenshot(screens[0]), task]
    history += [
        *response.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": seen},
    ]
