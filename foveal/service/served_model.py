"""What all requests for one model share."""

from dataclasses import dataclass
from typing import Literal

from foveal.engine.client import EngineCoreClient
from foveal.errors import RequestError
from foveal.protocol.sampling import Sampling
from foveal.service.defaults import SamplingDefaults
from foveal.service.engine_queue import EngineQueue
from foveal.service.input_processor import InputProcessor
from foveal.service.structured_output import StructuredOutputBuilder


@dataclass(frozen=True)
class ServedModel:
    """A model whose engine has started, with the stages that lead a request to it."""

    inputs: InputProcessor
    structured_outputs: StructuredOutputBuilder
    defaults: SamplingDefaults
    engine_queue: EngineQueue
    engine: EngineCoreClient
    max_model_len: int

    def check_task(self, task: Literal["generate", "embed", "score"]) -> None:
        """Refuses a task that this kind of model does not do, and says what it does."""
        pooling = self.inputs.processor.pooling
        if not pooling:
            tasks = ["generate"]
            advice = (
                "It answers chats, at /v1/chat/completions. For embeddings and scores, serve a "
                "model such as google/embeddinggemma-2"
            )
        elif pooling.is_reranker:
            tasks = ["score"]
            advice = "It scores documents against a query, at /v1/rerank and /score"
        else:
            tasks = ["embed", "score"]
            advice = "It embeds, at /v1/embeddings, and ranks by similarity, at /v1/rerank"
        if task not in tasks:
            raise RequestError(
                f"this model cannot {task}. {advice}.", param="model", code="unsupported_task"
            )

    def resolve(self, sampling: Sampling) -> Sampling:
        """Checks the token ids against the vocabulary, and fills in the server's defaults."""
        self.inputs.processor.check_token_ids(sampling.logit_bias or (), "logit_bias")
        self.inputs.processor.check_token_ids(sampling.stop_token_ids, "stop_token_ids")
        return self.defaults.fill(sampling)

    async def aclose(self) -> None:
        await self.engine.close()
        await self.inputs.aclose()
        self.structured_outputs.close()
