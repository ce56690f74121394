"""The engine: a scheduler and a model runner, driven one step at a time."""

from foveal.engine.messages import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    SchedulerStats,
)
from foveal.engine.runner.model_runner import ModelRunner, StepInFlight
from foveal.engine.scheduling.outputs import SchedulerOutput
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager


class EngineCore:
    """With `async_scheduling`, it launches each step before it reads the tokens of the last.

    A GPU then decodes without waiting for the host, and `step` returns the last one's outputs.
    Drafts need the last token, so steps are waited for while a request has a prediction.
    """

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, grammars: StructuredOutputManager
    ) -> None:
        self.scheduler, self.runner, self._grammars = scheduler, runner, grammars
        self.async_scheduling = runner.kernels.is_asynchronous
        self._in_flight: StepInFlight | None = None
        self._held: SchedulerOutput | None = None  # scheduled, and launched by the next call

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._in_flight or self._held)

    def add_request(self, request: EngineCoreRequest) -> None:
        grammar = None
        if request.grammar:
            grammar = self._grammars.start_compiling(request.grammar, request.is_grammar_slow)
        self.scheduler.add_request(request, grammar)

    def abort_request(self, request_id: int) -> None:
        self.scheduler.abort_request(request_id)

    def step(self) -> EngineCoreOutputs:
        if step := self._held:
            step.requests = [r for r in step.requests if not r.sequence.is_finished]
            self._held = None
        elif (step := self.scheduler.schedule()).tiles and self._in_flight:
            # Launching the encoder takes nearly as long as running it, so tokens are sent first.
            self._held = step
            return self.scheduler.report(self._finish(), SchedulerStats())
        launched = self.runner.execute(step, self._in_flight)
        outputs = self._finish()  # before sampling, as a grammar has to know the last token
        if step.requests or step.tiles:
            self._in_flight = self.runner.sample(launched)
        outputs += self.scheduler.advance(step, launched.launch)
        if not self.async_scheduling or step.num_draft_tokens or self.scheduler.has_predictions:
            outputs += self._finish()
        return self.scheduler.report(outputs, step.stats)

    def _finish(self) -> list[EngineCoreOutput]:
        in_flight, self._in_flight = self._in_flight, None
        if not in_flight:
            return []
        outputs = self.scheduler.update_from_output(in_flight.step, self.runner.wait(in_flight))
        while step := self.scheduler.accept_drafts(in_flight.step):
            in_flight = self.runner.sample(self.runner.resume(step, in_flight))
            outputs += self.scheduler.advance(step, in_flight.launch)
            outputs += self.scheduler.update_from_output(step, self.runner.wait(in_flight))
        return outputs
