from unittest.mock import Mock

import pytest

from foveal import OverloadedError, RequestError, Settings
from foveal.protocol.outputs import Logprob, Piece
from foveal.service.admission import AdmissionQueue

ENTRY = Logprob("a", b"a", 0)
HEAVY = Piece(0, "a", logprobs=(Logprob("a", b"a", 0, (ENTRY,) * 20),))


def fill(meter, count):
    for _ in range(count):
        meter.add(HEAVY)


def test_one_reply_cannot_fill_the_queue_nor_a_full_queue_fail_a_short_one():
    queue = AdmissionQueue(Settings(max_queued_bytes="16MiB"))
    with queue.hold(Mock()) as greedy, queue.hold(Mock()) as other, queue.hold(Mock()) as small:
        with pytest.raises(RequestError, match="Stream it"):
            fill(queue.meter_reply(greedy), 1000)
        queue.charge(other, 13 * 2**20 - 5000)
        fill(meter := queue.meter_reply(small), 200)
        with pytest.raises(OverloadedError):
            fill(meter, 200)
