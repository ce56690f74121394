"""What a model is and can do, which is known without loading its weights."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from foveal.config.quantization import read_quantization
from foveal.config.settings import Settings
from foveal.errors import RequestError

if TYPE_CHECKING:
    from foveal.processors.processor import Processor

Capability = Literal["completion", "vision", "tools", "thinking", "embedding", "rerank"]  # Ollama's
TaskName = Literal["generate", "embed", "score"]

NEEDED_CAPABILITIES: dict[TaskName, Capability] = {
    "generate": "completion",
    "embed": "embedding",
    "score": "rerank",
}


@dataclass(frozen=True)
class ModelFacts:
    """Describes a model from its files. The defaults stand for one whose files cannot be read."""

    model_type: str = ""
    capabilities: tuple[Capability, ...] = ()
    max_positions: int = 0
    quantization: str = ""  # or else the type of its weights
    weight_bytes: int = 0  # in its files
    modified_at: float = 0
    digest: str = ""  # which changes when its weights' files do

    @classmethod
    def of(cls, settings: Settings, processor: "Processor") -> "ModelFacts":
        checkpoint = processor.family.checkpoint
        config = checkpoint.read_json("config.json")
        paths = checkpoint.all_weight_files()
        stats = [path.stat() for path in paths if path.is_file()]  # dummy weights have no files
        identity = (settings.model, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
        stored = read_quantization(checkpoint)
        quantization = (
            settings.quantization
            or (stored.method if stored else None)
            or config.get("dtype")
            or config.get("torch_dtype")
        )
        return cls(
            model_type=str(config.get("model_type")),
            capabilities=_list_capabilities(settings, processor),
            max_positions=processor.family.model_config.max_positions,
            quantization=str(quantization or ""),
            weight_bytes=sum(stat.st_size for stat in stats),
            modified_at=max((stat.st_mtime for stat in stats), default=0),
            digest=hashlib.sha256(ascii(identity).encode()).hexdigest(),
        )

    def check_task(self, task: TaskName) -> None:
        """Refuses a task that this kind of model does not do, and says what it does."""
        if NEEDED_CAPABILITIES[task] in self.capabilities:
            return
        if "completion" in self.capabilities:
            advice = (
                "It answers chats, at /v1/chat/completions. For embeddings and scores, use a "
                "model such as google/embeddinggemma-2"
            )
        elif "embedding" in self.capabilities:
            advice = "It embeds, at /v1/embeddings, and ranks by similarity, at /v1/rerank"
        else:
            advice = "It scores documents against a query, at /v1/rerank and /score"
        raise RequestError(
            f"this model cannot {task}. {advice}.", param="model", code="unsupported_task"
        )


def _list_capabilities(settings: Settings, processor: "Processor") -> tuple[Capability, ...]:
    capabilities: list[Capability]
    if not processor.pooling:
        capabilities = ["completion", "tools"]
        if processor.reasoning_format:
            capabilities.append("thinking")
    elif processor.pooling.is_reranker:
        capabilities = ["rerank"]
    else:
        capabilities = ["embedding", "rerank"]
    if processor.vision and settings.takes_media:
        capabilities.append("vision")
    return tuple(capabilities)
