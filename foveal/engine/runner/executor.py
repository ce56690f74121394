"""Runs the scheduler's steps on a model runner: the encoder, the model and the sampler."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from foveal.engine.messages import Token
from foveal.engine.runner.encoder_runner import EncodedTiles
from foveal.engine.runner.input_batch import SampledTokens, pack_batch
from foveal.engine.runner.isolation import run_isolated_rows
from foveal.engine.runner.model_runner import ModelRunner
from foveal.engine.sampling.logits_processor import Row
from foveal.engine.sampling.sampler import count_logprobs, read_tokens
from foveal.engine.scheduling.outputs import RunnerOutput, ScheduledRequest, SchedulerOutput
from foveal.errors import EngineError, FovealError, brief, is_out_of_memory, out_of_memory
from foveal.kernels.transfer import Timestamp, download, upload

_MODEL_FAILED = "The model failed"
_ENCODER_FAILED = "An image could not be encoded"
_EMBEDDINGS_NOT_FINITE = f"{_ENCODER_FAILED} (the vision encoder's output is not finite)"

Errors = dict[int, FovealError]  # by request id


@dataclass(frozen=True)
class ExecutedStep:
    """A step whose encoder and model have been launched."""

    step: SchedulerOutput
    started_at: Timestamp
    encoded_at: Timestamp
    tiles: EncodedTiles
    computed: list[ScheduledRequest]  # those that had their tiles, and did not fail
    logits: Tensor | None  # a row for each of those, followed by one for each draft token
    errors: Errors


@dataclass(frozen=True)
class PendingOutput:
    """A step that has been launched in full. Its host tensors are valid after `ended_at`."""

    executed: ExecutedStep  # without its logits
    sampled: list[ScheduledRequest]
    rows: list[Row]  # of the results
    results: Tensor | None  # the sampler's, on the device
    host_results: Tensor | None
    unsampled: list[ScheduledRequest]  # whose chunks end inside a prompt
    are_finite: Tensor | None  # the logits of those, on the host
    ended_at: Timestamp

    @property
    def step(self) -> SchedulerOutput:
        return self.executed.step

    @property
    def skipped(self) -> set[int]:
        """The ids of the requests that wait for tiles or have failed, and so have not moved on."""
        if len(self.sampled) + len(self.unsampled) == len(self.step.requests):
            return set()
        done = {request.request_id for request in self.sampled + self.unsampled}
        return {request.request_id for request in self.step.requests} - done


class Executor:
    """Takes each step through `execute`, `sample` and `wait`. Only the last waits for a GPU.

    A request that raises, or whose numbers are not finite, fails alone.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._device = runner.device

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput, previous: PendingOutput | None = None) -> ExecutedStep:
        """Launches the encoder, and then the model for each request whose tiles are all ready.

        The tokens of a `previous` step that has not been waited for are taken from the device.
        """
        runner = self._runner
        started_at = Timestamp(self._device)
        tiles = EncodedTiles()
        if runner.encoder_runner:
            tiles = runner.encoder_runner.execute(step.encoder)
        encoded_at = Timestamp(self._device) if step.encoder.tiles else started_at
        errors = _find_encoder_errors(step, tiles)
        ready = [r for r in step.requests if not r.awaited_tiles or self._has_tiles(r)]

        sampled_tokens = None
        if previous and previous.results is not None:
            sequences = [request.sequence for request in previous.sampled]
            sampled_tokens = SampledTokens(previous.results[:, 0], sequences)

        def forward(requests: list[ScheduledRequest]) -> Tensor:
            for request in requests:
                if request.sequence.placed_lora:
                    runner.require_lora(request.sequence.placed_lora)
            batch = pack_batch(requests, runner.encoder_cache, sampled_tokens, self._device)
            logits = runner.forward(batch)
            if runner.proposer:
                runner.proposer.assign_rows(requests)
            return logits

        logits, faults = run_isolated_rows(forward, ready, self._device)
        return ExecutedStep(
            step=step,
            started_at=started_at,
            encoded_at=encoded_at,
            tiles=tiles,
            computed=_without(ready, faults),
            logits=logits,
            errors=errors | _as_errors(ready, faults),
        )

    @torch.inference_mode()
    def sample(self, executed: ExecutedStep) -> PendingOutput:
        """Launches the sampler, and the copy of its results. All earlier tokens must be known."""
        requests = [request for request in executed.computed if request.samples]
        unsampled = [request for request in executed.computed if not request.samples]
        logits = executed.logits
        are_finite = None
        if logits is not None and unsampled:  # such a step has no drafts
            order = np.argsort([not r.samples for r in executed.computed], kind="stable")
            logits, others = logits[upload(order, self._device)].tensor_split([len(requests)])
            are_finite = download(others.amax(1).isfinite())

        rows = _rows_of(requests)
        num_logprobs = count_logprobs(rows, self._runner.spec.vocab_size)

        def sample(subset: list[ScheduledRequest]) -> Tensor:
            assert logits is not None
            if len(subset) == len(requests):
                return self._sample_rows(logits, rows, num_logprobs)
            subset_rows = _rows_of(subset)
            start = rows.index(subset_rows[0])
            subset_logits = logits[start : start + len(subset_rows)]
            return self._sample_rows(subset_logits, subset_rows, num_logprobs)

        results, faults = run_isolated_rows(sample, requests, self._device)
        sampled = _without(requests, faults)
        errors = executed.errors | _as_errors(requests, faults)
        return PendingOutput(
            executed=replace(executed, logits=None, errors=errors),
            sampled=sampled,
            rows=_rows_of(sampled) if faults else rows,
            results=results,
            host_results=None if results is None else download(results),
            unsampled=unsampled,
            are_finite=are_finite,
            ended_at=Timestamp(self._device),
        )

    def wait(self, pending: PendingOutput) -> RunnerOutput:
        """Waits for the device to finish a step. A step that only decodes waits nowhere else."""
        pending.ended_at.wait()
        executed = pending.executed
        output = RunnerOutput(
            errors=dict(executed.errors),
            seconds=pending.ended_at.seconds_since(executed.started_at),
            encoder_seconds=executed.encoded_at.seconds_since(executed.started_at),
        )
        if pending.host_results is not None:
            self._read_results(pending.host_results, pending, output)
        if pending.are_finite is not None:
            are_finite = pending.are_finite.tolist()
            for request, is_finite in zip(pending.unsampled, are_finite, strict=True):
                if not is_finite:
                    output.errors[request.request_id] = logits_not_finite()
        if executed.tiles.are_finite:
            assert self._runner.encoder_runner
            bad_tiles = self._runner.encoder_runner.discard_not_finite(executed.tiles)
            for request in executed.step.requests:
                if bad_tiles.intersection(request.awaited_tiles):
                    output.errors[request.request_id] = _failure(_EMBEDDINGS_NOT_FINITE)
        return output

    def _sample_rows(self, logits: Tensor, rows: list[Row], num_logprobs: int | None) -> Tensor:
        return self._runner.sampler.sample(logits, rows, num_logprobs)

    def _read_results(self, results: Tensor, pending: PendingOutput, output: RunnerOutput) -> None:
        _verify_drafts(pending.sampled, read_tokens(results, pending.rows), output)

    def _has_tiles(self, request: ScheduledRequest) -> bool:
        """Says whether a request that waited for tiles has tokens that can be computed now."""
        cache = self._runner.encoder_cache
        return request.stop > request.start and all(key in cache for key in request.awaited_tiles)


def _rows_of(requests: list[ScheduledRequest]) -> list[Row]:
    rows = []
    for request in requests:
        rows.append(Row(request.sequence))
        if request.draft:
            lengths = range(1, len(request.draft) + 1)
            rows += [Row(request.sequence, request.draft[:length]) for length in lengths]
    return rows


def _verify_drafts(
    requests: list[ScheduledRequest], tokens: list[Token | None], output: RunnerOutput
) -> None:
    """Gives each request its rows' tokens, up to the first that differs from its draft.

    A draft row without a token only ends the draft. If the answer gets there, the next step says
    what is wrong.
    """
    start = 0
    for request in requests:
        token = tokens[start]
        if not token:
            output.errors[request.request_id] = logits_not_finite()
        elif request.draft:
            rows = tokens[start : start + 1 + len(request.draft)]
            output.tokens[request.request_id] = tuple(_accept(rows, request.draft))
        else:
            output.tokens[request.request_id] = (token,)
        start += 1 + len(request.draft)


def _accept(tokens: list[Token | None], draft: tuple[int, ...]) -> Iterator[Token]:
    for token, draft_id in zip_longest(tokens, draft):
        if not token:
            return
        yield token
        if token.id != draft_id:
            return


def _find_encoder_errors(step: SchedulerOutput, tiles: EncodedTiles) -> Errors:
    return {
        request.request_id: _failure(_ENCODER_FAILED, error)
        for key, error in tiles.errors.items()
        for request in step.requests
        if key in request.awaited_tiles
    }


def _without(
    requests: list[ScheduledRequest], faults: dict[int, Exception]
) -> list[ScheduledRequest]:
    if not faults:
        return requests
    return [request for index, request in enumerate(requests) if index not in faults]


def _as_errors(requests: list[ScheduledRequest], faults: dict[int, Exception]) -> Errors:
    return {requests[i].request_id: _failure(_MODEL_FAILED, fault) for i, fault in faults.items()}


def logits_not_finite() -> FovealError:
    return _failure("The model's logits were not finite")


def _failure(what: str, cause: Exception | None = None) -> FovealError:
    if isinstance(cause, EngineError):
        return cause
    if cause and is_out_of_memory(cause):
        return out_of_memory()
    return EngineError(f"{what} ({brief(cause)})." if cause else f"{what}.", code="request_failed")
