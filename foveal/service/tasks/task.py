"""The interface of a task, and its way into the engine."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol, TypeVar

from foveal.engine.messages import EngineCoreOutput, EngineCoreRequest
from foveal.mm.fetch import Charge
from foveal.protocol.chat import Chat
from foveal.protocol.lora import Lora
from foveal.protocol.prompt import Prompt
from foveal.service.backend import Source
from foveal.service.engine_queue import EngineQueue
from foveal.service.input_processor import PreparedRequest
from foveal.service.scope import Scope
from foveal.service.served_model import ServedModel
from foveal.service.trace import Trace
from foveal.utils.concurrency import map_concurrently

Result_co = TypeVar("Result_co", covariant=True)
AnySource = TypeVar("AnySource", bound=Source)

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
        scope: Scope,
        charge: Charge,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self.model = model
        self.trace = trace
        self._scope = scope
        self.on_progress = on_progress  # with the tiles that are done, and all of them
        self.is_checked = asyncio.Event()  # no mistake of the caller's is left to be found
        self.is_submitted = False
        self.charge = charge
        self._place: EngineQueue | None = None  # the queue that it has a place from
        self._request_ids: list[int] = []
        self._waiting = ExitStack()  # for the engine, in the trace

    def charge_tokens(self, num_tokens: int) -> None:
        self.charge(_BYTES_PER_TOKEN * num_tokens)

    async def fetch(self, chat: Chat) -> Chat:
        return await self.model.inputs.fetch(chat, self.charge, self.trace)

    async def prepare(self, source: Source, trace: Trace | None = None) -> PreparedRequest:
        """Prepares a source for this tenant's caches. A trial has its own `trace`."""
        source = self._in_scope(source)
        return await self.model.inputs.prepare(source, self.charge, trace or self.trace)

    async def expand(self, chat: Chat) -> PreparedRequest:
        """Does what `prepare` does, but leaves the chat to be rendered."""
        return await self.model.inputs.expand(self._in_scope(chat), self.charge, self.trace)

    async def enter_engine(self, inputs: Sequence[PreparedRequest]) -> list[Prompt]:
        """Builds the prompts, which is the last of the checks, and waits for a place."""
        model = self.model

        async def build_one(prepared: PreparedRequest) -> list[Prompt]:
            return await model.inputs.build_prompts(prepared, model.max_model_len, self.trace)

        async def build() -> list[Prompt]:
            by_input = await map_concurrently(build_one, inputs, INPUTS_AT_ONCE)
            prompts = list(itertools.chain.from_iterable(by_input))
            self.charge_tokens(sum(len(prompt.token_ids) for prompt in prompts))
            return prompts

        return await self.enter_engine_with(build, any(prepared.items for prepared in inputs))

    async def enter_engine_with(
        self, build: Callable[[], Awaitable[list[Prompt]]], has_images: bool
    ) -> list[Prompt]:
        """Does what `enter_engine` does, for a task that builds its own prompts."""

        async def build_in_scope() -> list[Prompt]:
            prompts = await build()
            if self._scope.lora:
                prompts = await asyncio.to_thread(_with_lora, prompts, self._scope.lora)
            self.is_checked.set()
            return prompts

        model = self.model
        queue = model.lora_engine_queue if self._scope.lora else model.engine_queue
        prompts = await queue.enter(build_in_scope, has_images, self.trace)
        self._place = queue
        self._waiting.enter_context(self.trace.timing("queue"))
        return prompts

    def submit(self, requests: list[EngineCoreRequest]) -> asyncio.Queue[EngineCoreOutput]:
        """Sends sequences to the engine, and returns the queue that their outputs arrive in."""
        outputs: asyncio.Queue[EngineCoreOutput] = asyncio.Queue()

        def receive(output: EngineCoreOutput) -> None:
            if output.encoder_seconds:
                self.trace.count_as_work("encoder", output.encoder_seconds)
            if output.prefill_seconds:
                self.trace.count_as_work("prefill", output.prefill_seconds)
            outputs.put_nowait(output)

        self._request_ids = [request.id for request in requests]
        self.model.engine.submit(requests, receive)
        self.is_submitted = True
        return outputs

    async def run_to_end(self, requests: list[EngineCoreRequest]) -> list[EngineCoreOutput]:
        """Returns each sequence's last output, in their order. Raises the first error."""
        outputs = self.submit(requests)
        last_outputs: dict[int, EngineCoreOutput] = {}
        while len(last_outputs) < len(requests):
            output = await outputs.get()
            if output.error:
                raise output.error
            if output.is_last:
                last_outputs[output.request_id] = output
        return [last_outputs[request.id] for request in requests]

    def leave_engine(self) -> None:
        """Aborts the sequences that have not ended, and gives up the place."""
        # The waiting choices go first, or they would start in the running ones' places.
        while self._request_ids:
            self.model.engine.abort(self._request_ids.pop())
        self._waiting.close()
        if self._place:
            self._place.leave()
            self._place = None

    def _in_scope(self, source: AnySource) -> AnySource:
        if not self._scope.tenant:
            return source
        return replace(source, cache_salt=f"{self._scope.tenant} {source.cache_salt}")


def _with_lora(prompts: list[Prompt], lora: Lora) -> list[Prompt]:
    return [replace(prompt, lora=lora) for prompt in prompts]


class Task(Protocol[Result_co]):
    """Something to do with a prepared request."""

    async def run(self, prepared: PreparedRequest, context: TaskContext) -> Result_co: ...
