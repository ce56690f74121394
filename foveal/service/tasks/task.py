"""The interface of a task, and its way into the engine."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest
from foveal.mm.fetch import Charge
from foveal.protocol.lora import Lora
from foveal.protocol.prompt import Prompt
from foveal.service.engine_queue import EngineQueue
from foveal.service.input_processor import PreparedRequest
from foveal.service.served_model import ServedModel
from foveal.service.trace import Trace
from foveal.utils.concurrency import map_concurrently

Result_co = TypeVar("Result_co", covariant=True)

INPUTS_AT_ONCE = 8  # of one request that has several, at each stage before the engine
_BYTES_PER_TOKEN = 40  # of a prompt, as a Python integer in a tuple
_request_ids = itertools.count()


def new_request_id() -> int:
    return next(_request_ids)


class TaskContext:
    """One request's use of the model: its trace, its memory and its place in the engine."""

    def __init__(
        self,
        model: ServedModel,
        trace: Trace,
        charge: Charge,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self.model = model
        self.trace = trace
        self.lora: Lora | None = None
        self.on_progress = on_progress  # with the tiles that are done, and all of them
        self.is_checked = asyncio.Event()  # no mistake of the caller's is left to be found
        self.is_submitted = False
        self.charge = charge
        self._place: EngineQueue | None = None  # the queue that it has a place from
        self._request_ids: list[int] = []

    def charge_tokens(self, num_tokens: int) -> None:
        self.charge(_BYTES_PER_TOKEN * num_tokens)

    async def enter_engine(self, inputs: Sequence[PreparedRequest]) -> list[Prompt]:
        """Builds the prompts, which is the last of the checks, and waits for a place."""
        model = self.model

        async def build_one(prepared: PreparedRequest) -> list[Prompt]:
            return await model.inputs.build_prompts(prepared, model.max_model_len, self.trace)

        async def build() -> list[Prompt]:
            by_input = await map_concurrently(build_one, inputs, INPUTS_AT_ONCE)
            prompts = list(itertools.chain.from_iterable(by_input))
            if self.lora:
                prompts = await asyncio.to_thread(_with_lora, prompts, self.lora)
            self.charge_tokens(sum(len(prompt.token_ids) for prompt in prompts))
            self.is_checked.set()
            return prompts

        has_images = any(prepared.items for prepared in inputs)
        queue = model.lora_engine_queue if self.lora else model.engine_queue
        prompts = await queue.enter(build, has_images, self.trace)
        self._place = queue
        return prompts

    def submit(self, requests: list[EngineCoreRequest]) -> asyncio.Queue[EngineCoreOutput]:
        """Sends sequences to the engine, and returns the queue that their outputs arrive in."""
        outputs: asyncio.Queue[EngineCoreOutput] = asyncio.Queue()
        self._request_ids = [request.id for request in requests]
        self.model.engine.submit(requests, outputs.put_nowait)
        self.is_submitted = True
        return outputs

    def leave_engine(self) -> None:
        """Aborts the sequences that have not ended, and gives up the place."""
        # The waiting choices go first, or they would start in the running ones' places.
        while self._request_ids:
            self.model.engine.abort(self._request_ids.pop())
        if self._place:
            self._place.leave()
            self._place = None


def _with_lora(prompts: list[Prompt], lora: Lora) -> list[Prompt]:
    return [replace(prompt, lora=lora) for prompt in prompts]


class Task(Protocol[Result_co]):
    """Something to do with a prepared request."""

    async def run(self, prepared: PreparedRequest, context: TaskContext) -> Result_co: ...
