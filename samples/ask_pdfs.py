"""Finds the pages of some PDFs that best fit a question, and answers it from them.

python samples/ask_pdfs.py "What is the total?" FOLDER
"""

import json
import subprocess
import sys

import pypdfium2

import foveal

NUM_PAGES = 2
question, folder = sys.argv[1:]

search = [sys.executable, "-m", "foveal", "search", question, folder, "--json", "--top", "100"]
lines = subprocess.run(search, stdout=subprocess.PIPE, text=True).stdout.splitlines()
matches = [match for match in map(json.loads, lines) if match["source"].lower().endswith(".pdf")]
if not matches:
    sys.exit("No page was found.")

content = []
for match in matches[:NUM_PAGES]:
    print(f"{match['source']}, page {match['page']}")
    page = pypdfium2.PdfDocument(match["source"])[match["page"] - 1]
    content.append({"type": "image_url", "image_url": {"url": page.render(scale=2).to_pil()}})
content.append({"type": "text", "text": question})

with foveal.Model() as model:
    reply = model.chat([{"role": "user", "content": content}], foveal.Sampling(max_tokens=100))
print(reply.text.strip())
