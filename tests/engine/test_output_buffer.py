import pytest

from foveal.engine.messages import EngineCoreOutput, EngineCoreOutputs, SchedulerStats, Token
from foveal.engine.output_buffer import OutputBuffer


def first_id(output):
    return output.tokens[0].id if output.tokens else None


def sent_after(reports, step_seconds):
    """The token ids of each report that went out."""
    sent, now = [], 0
    outbox = OutputBuffer(sent.append, lambda: now)
    for report in reports:
        now += step_seconds
        outbox.put(report)
    return [[first_id(output) for output in report.outputs] for report in sent]


def step(token_id, finish_reason=None, **fields):
    return EngineCoreOutputs([EngineCoreOutput(1, (Token(token_id),), finish_reason)], **fields)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.01, [[0], [1, 2, 3, 4], [5, 6]]), (0.05, [[i] for i in range(7)])],
)
def test_only_quick_steps_are_gathered_and_never_an_answers_ends(seconds, expected):
    assert sent_after([*map(step, range(6)), step(6, "stop")], seconds) == expected


@pytest.mark.parametrize(
    "news", [EngineCoreOutputs([EngineCoreOutput(1, error="It failed.")]), EngineCoreOutputs()]
)
def test_nothing_is_held_once_nothing_decodes(news):
    expected = [1, *(first_id(output) for output in news.outputs)]
    assert sent_after([step(0), step(1), news], 0.001) == [[0], expected]


@pytest.mark.parametrize(
    "other",
    [
        EngineCoreOutput(2, (Token(9),)),
        EngineCoreOutput(2, (Token(9),), "length"),
        EngineCoreOutput(2, num_tiles_done=1),
    ],
)
def test_one_requests_news_goes_at_once_and_leaves_the_others_tokens_together(other):
    both = EngineCoreOutputs([*step(2).outputs, other])
    sent = sent_after([step(0), step(1), both, step(3, "stop")], 0.001)
    assert sent == [[0], [first_id(other)], [1, 2, 3]]


def test_an_answer_that_ends_behind_its_own_token_is_sent():
    two_steps = EngineCoreOutputs([*step(2).outputs, *step(3, "length").outputs])
    assert sent_after([step(0), step(1), two_steps], 0.001) == [[0], [1, 2, 3]]


@pytest.mark.parametrize(("num_hits", "expected"), [(0, [1, 2]), (1, [])])
def test_tokens_do_not_wait_for_the_encoder(num_hits, expected):
    admitting = step(2, stats=SchedulerStats(encoder_queries=1, encoder_hits=num_hits))
    assert sent_after([step(0), step(1), admitting], 0.001) == [[0], expected]


def test_a_steps_counts_are_never_dropped():
    sent = []
    buffer = OutputBuffer(sent.append, lambda: 0)
    for token_id in range(3):
        buffer.put(step(token_id, stats=SchedulerStats(preemptions=1)))
    assert sum(report.stats.preemptions for report in sent) == 3
