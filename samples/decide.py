"""Asks three typed questions about a photo in one request. Start `foveal serve` first."""

import base64
import os
from pathlib import Path

import openai

photo = base64.b64encode(Path(__file__).with_name("cat.png").read_bytes()).decode()
image = {"type": "input_image", "image_url": f"data:image/png;base64,{photo}", "detail": "low"}
animals = [{"value": name} for name in ("cat", "dog", "horse")]
distances = [{"label": label} for label in ("far away", "a few steps away", "very close")]

url = os.environ.get("FOVEAL_URL", "http://127.0.0.1:8000")
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("FOVEAL_API_KEY", "unused"))
decision = client.decisions.create(
    model=client.models.list().data[0].id,
    input=[{"role": "user", "content": [image]}],
    questions=[
        {"type": "predicate", "instructions": "Is there a person in the photo?"},
        {"type": "choice", "instructions": "What animal is this?", "choices": animals},
        {"type": "score", "instructions": "How close is the animal?", "levels": distances},
    ],
)
person, animal, closeness = decision.answers
print(f"person: {person.probability:.2f}")
print("animal:", ", ".join(f"{one.value} {one.probability:.2f}" for one in animal.probabilities))
print(f"closeness: {closeness.score:.2f} of 2")
