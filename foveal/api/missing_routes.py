"""Explains a request for a route that other servers have and foveal lacks."""

_NAME_IT = "Name the model when the server starts, as in: foveal serve MODEL OTHER_MODEL"
_NO_AUDIO = "It takes text, images, documents and videos, and no audio"
_SEND_FILES = "Send a file inside the request, or answer a file of requests with foveal run-batch"
_ON_DEMAND = "A model loads when a request names it, and --idle-timeout unloads it"
_NAME_THE_ADAPTER = "Serve adapters with --lora-modules, and name one as a request's model"
_USE_RESPONSES = "Use POST /v1/responses, with previous_response_id to go on from a response"

# Each also stands for the paths under it.
_ADVICE = {
    # Ollama's
    "/api/pull": f"No request makes it download a model. {_NAME_IT}",
    "/api/create": "Give a model its own name and settings in the server's --config",
    "/api/copy": "Give a model more names with served-model-name, in the server's --config",
    "/api/delete": "Start the server without the model, and free its files with hf cache rm",
    "/api/push": "Upload a model with hf upload",
    "/api/blobs": _NAME_IT,
    "/api/me": "It has no accounts",
    "/api/signout": "It has no accounts",
    "/api/web_search": "It does not search the web",
    "/api/web_fetch": "It fetches only the files that a chat links to",
    # OpenAI's and Anthropic's
    "/v1/audio": _NO_AUDIO,
    "/v1/realtime": _NO_AUDIO,
    "/v1/images": "It reads images, and makes none",
    "/v1/videos": "It reads videos, and makes none",
    "/v1/files": _SEND_FILES,
    "/v1/uploads": _SEND_FILES,
    "/v1/batches": _SEND_FILES,
    "/v1/messages/batches": _SEND_FILES,
    "/v1/vector_stores": "Use POST /v1/embeddings, or foveal search",
    "/v1/fine_tuning": f"It does not train. {_NAME_THE_ADAPTER}",
    "/v1/moderations": "Ask a model your own questions, with POST /v1/decisions",
    "/v1/assistants": _USE_RESPONSES,
    "/v1/threads": _USE_RESPONSES,
    "/v1/conversations": _USE_RESPONSES,
    "/v1/responses": _USE_RESPONSES,
    "/v1/complete": "Use POST /v1/messages",
    # vLLM's and llama.cpp's
    "/lora-adapters": _NAME_THE_ADAPTER,
    "/models/load": _ON_DEMAND,
    "/models/unload": _ON_DEMAND,
    "/sleep": _ON_DEMAND,
    "/wake_up": _ON_DEMAND,
    "/pooling": "Use POST /v1/embeddings",
    "/classify": "Use POST /v1/decisions, or /v1/rerank",
    "/detokenize": "POST /tokenize gives a prompt as both text and tokens",
    "/apply-template": "Use POST /tokenize",
    "/completion": "Use POST /v1/completions",
    "/infill": "Use POST /v1/completions, with the model's own markers in the prompt",
    "/props": "Use GET /v1/models",
    "/slots": "Use GET /metrics",
    "/version": "Use GET /api/version",
}


def explain(path: str) -> str | None:
    """Returns the message for a known route that foveal lacks, or None for any other path."""
    for route, advice in _ADVICE.items():
        if f"{path}/".startswith(f"{route}/"):
            return f"foveal does not have this route. {advice}."
    return None
