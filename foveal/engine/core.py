"""The engine: a scheduler and a model, driven one step at a time."""

from foveal.engine.messages import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from foveal.engine.runner.executor import Executor, PendingOutput
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.runner.pooler import PoolingExecutor
from foveal.engine.scheduling.scheduler import Scheduler
from foveal.engine.structured_output import StructuredOutputManager


class EngineCore:
    """Runs the scheduler and the model, one step at a time.

    With `async_scheduling`, it launches each step before it reads the tokens of the last, so that
    a GPU never waits for the host. `step` then returns the outputs of the step before.
    """

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, grammars: StructuredOutputManager
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.async_scheduling = runner.kernels.is_asynchronous
        self._executor = PoolingExecutor(runner) if runner.spec.is_pooling else Executor(runner)
        self._grammars = grammars
        self._pending: PendingOutput | None = None  # of a step that is still on the device

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._pending is not None

    def add_request(self, request: EngineCoreRequest) -> None:
        grammar = None
        if request.grammar:
            grammar = self._grammars.start_compiling(request.grammar, request.is_grammar_slow)
        self.scheduler.add_request(request, grammar)

    def abort_request(self, request_id: int) -> None:
        self.scheduler.abort_request(request_id)

    def step(self) -> EngineCoreOutputs:
        # A draft follows the last token, so that has to be known first.
        if self.async_scheduling and not self.scheduler.expects_drafts:
            return self._overlapped_step()
        return self._plain_step()

    def _plain_step(self) -> EngineCoreOutputs:
        outputs = self._finish_pending()  # left by an overlapped step
        step = self.scheduler.schedule(may_draft=True)
        if self.runner.proposer:
            proposals = self.runner.proposer.propose(step.requests, self.runner.caches)
            self.scheduler.drafts.take_proposals(step, proposals)
        executed = self._executor.execute(step)
        pending = self._executor.sample(executed)
        self.scheduler.advance(step, pending.skipped)
        outputs += self.scheduler.update_from_output(step, self._executor.wait(pending))
        return self.scheduler.report(outputs, step.stats)

    def _overlapped_step(self) -> EngineCoreOutputs:
        step = self.scheduler.schedule(may_draft=False)
        # Launching the encoder takes nearly as long as running it, so tokens are sent first.
        # A request that has just failed would otherwise be run, and fail, once more.
        if self._pending and (step.encoder.tiles or self._pending.executed.errors):
            return self.scheduler.report(self._finish_pending(), step.stats)
        executed = self._executor.execute(step, self._pending)
        outputs = self._finish_pending()  # before sampling, as a grammar has to know the last token
        if step.requests:
            self._pending = self._executor.sample(executed)
        self.scheduler.advance(step, self._pending.skipped if self._pending else set())
        return self.scheduler.report(outputs, step.stats)

    def _finish_pending(self) -> list[EngineCoreOutput]:
        pending = self._pending
        if not pending:
            return []
        self._pending = None
        return self.scheduler.update_from_output(pending.step, self._executor.wait(pending))
