"""Takes a request's many inputs through the engine, and returns the vector of each."""

from collections.abc import Iterator, Sequence

import numpy as np

from foveal.engine.messages import EngineCoreRequest
from foveal.protocol.chat import Chat
from foveal.protocol.pooling import Vectors
from foveal.service.backend import Source
from foveal.service.input_processor import PreparedRequest
from foveal.service.tasks.task import INPUTS_AT_ONCE, TaskContext, new_request_id
from foveal.utils.concurrency import map_concurrently

_ITEMS_AT_ONCE = 32  # whose tiles are in memory together, unless one input has more


def check_length(sources: Sequence[Source], num_repeated_chars: int, context: TaskContext) -> None:
    """Refuses too much text in all of the inputs together, with what is added to each of them."""
    num_chars = num_repeated_chars + sum(
        source.count_characters() if isinstance(source, Chat) else len(source.prompts[0])
        for source in sources
    )
    list_param = sources[-1].param.partition("[")[0]
    context.model.inputs.text_encoder.check_length(num_chars, list_param)


async def pool(sources: Sequence[Source], context: TaskContext) -> Vectors:
    """Returns the head's output for each input. All are fetched and rendered before any is run."""
    processor = context.model.inputs.processor
    assert processor.pooling
    width = len(processor.pooling.score_tokens) or processor.family.embedding_size
    context.charge(len(sources) * width * np.float32().nbytes)
    inputs = await map_concurrently(context.prepare, sources, INPUTS_AT_ONCE)
    # The engine takes them for one request in sharing its time.
    parent_id = new_request_id()
    vectors: dict[int, Vectors] = {}
    for indices in _split(inputs):
        batch = await _run_batch([inputs[index] for index in indices], parent_id, context)
        vectors |= zip(indices, batch, strict=True)
    context.trace.finish_reasons.append("stop")
    return np.stack([vectors[index] for index in range(len(inputs))])


def _split(inputs: Sequence[PreparedRequest]) -> Iterator[list[int]]:
    """Yields the inputs' indices in batches. Texts come first, so a long one fails at once."""
    batch: list[int] = []
    num_items = 0
    for index in sorted(range(len(inputs)), key=lambda index: bool(inputs[index].items)):
        num_more = len(inputs[index].items)
        if num_items and num_items + num_more > _ITEMS_AT_ONCE:
            yield batch
            batch = []
            num_items = 0
        batch.append(index)
        num_items += num_more
    yield batch


async def _run_batch(
    inputs: list[PreparedRequest], parent_id: int, context: TaskContext
) -> list[Vectors]:
    prompts = await context.enter_engine(inputs)
    requests = [EngineCoreRequest.for_pooling(new_request_id(), p, parent_id) for p in prompts]
    outputs = await context.run_to_end(requests)
    context.leave_engine()
    context.trace.cached_tokens += sum(output.num_cached_tokens for output in outputs)
    vectors = [output.vector for output in outputs if output.vector is not None]
    assert len(vectors) == len(requests)
    return vectors
