"""What all requests for one model share."""

from dataclasses import dataclass

from foveal.engine.client import EngineCoreClient
from foveal.protocol.sampling import Sampling
from foveal.service.defaults import SamplingDefaults
from foveal.service.engine_queue import EngineQueue
from foveal.service.input_processor import InputProcessor
from foveal.service.model_facts import ModelFacts
from foveal.service.structured_output import StructuredOutputBuilder


@dataclass(frozen=True)
class ServedModel:
    """A model whose engine has started, with the stages that lead a request to it."""

    inputs: InputProcessor
    structured_outputs: StructuredOutputBuilder
    defaults: SamplingDefaults
    engine_queue: EngineQueue
    # Requests for adapters may idle in the engine for a slot, so they have places of their own.
    lora_engine_queue: EngineQueue
    engine: EngineCoreClient
    max_model_len: int
    facts: ModelFacts

    def resolve(self, sampling: Sampling) -> Sampling:
        """Checks the token ids against the vocabulary, and fills in the server's defaults."""
        self.inputs.processor.check_token_ids(sampling.logit_bias or (), "logit_bias")
        self.inputs.processor.check_token_ids(sampling.stop_token_ids, "stop_token_ids")
        return self.defaults.fill(sampling)
