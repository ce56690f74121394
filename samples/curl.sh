#!/bin/sh
# Ask a running server about a picture:  sh samples/curl.sh [IMAGE]
set -eu
image=$(base64 < "${1:-$(dirname "$0")/cat.png}" | tr -d '\n')

# The body comes from standard input, as a photo is too long for a command line.
curl -sS --fail-with-body "${FOVEAL_URL:-http://127.0.0.1:8000}/v1/chat/completions" \
  -H "Authorization: Bearer ${FOVEAL_API_KEY:-none}" \
  -H "Content-Type: application/json" \
  --data-binary @- <<JSON
{
  "max_tokens": 100,
  "messages": [{"role": "user", "content": [
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,$image", "detail": "low"}},
    {"type": "text", "text": "Describe this image in one sentence."}
  ]}]
}
JSON
echo
