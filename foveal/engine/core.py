"""The engine: a scheduler and a model runner, driven one synchronous step at a time."""

from foveal.engine.messages import EngineCoreOutputs, EngineCoreRequest
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager


class EngineCore:
    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, grammars: StructuredOutputManager
    ) -> None:
        self.scheduler, self.runner, self._grammars = scheduler, runner, grammars

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add_request(self, request: EngineCoreRequest) -> None:
        grammar = self._grammars.start_compiling(request.grammar) if request.grammar else None
        self.scheduler.add_request(request, grammar)

    def abort_request(self, request_id: int) -> None:
        self.scheduler.abort_request(request_id)

    def step(self) -> EngineCoreOutputs:
        scheduler_output = self.scheduler.schedule()
        runner_output = self.runner.execute(scheduler_output)
        return self.scheduler.update_from_output(scheduler_output, runner_output)
