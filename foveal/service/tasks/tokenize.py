"""The task of `/tokenize`."""

from dataclasses import dataclass

from foveal.protocol.outputs import Tokenized
from foveal.service.input_processor import PreparedRequest
from foveal.service.tasks.task import TaskContext


@dataclass(frozen=True)
class Tokenize:
    """Shows a prompt as the model would get it. It does not use the engine."""

    async def run(self, prepared: PreparedRequest, context: TaskContext) -> Tokenized:
        return await context.model.inputs.tokenize(prepared, context.trace)
