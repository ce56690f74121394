"""A slow video has more RoPE positions than tokens."""

from dataclasses import replace

import numpy as np

from foveal.protocol.prompt import Prompt
from tests.engines import Run, assert_same


def test_an_answer_goes_on_past_the_last_position_of_the_context(cases):
    """A prefill's positions are on three axes, which never come from the table."""
    case = cases("qwen2_5_vl")
    usual = case.prompts[1]
    (image,) = usual.images
    positions = image.positions.copy()
    positions[0, -1] += case.processor.family.model_config.max_positions
    slow = replace(usual, images=(replace(image, positions=positions),))
    engine = case.engine(enable_prefix_caching=False)
    (answer,) = Run(engine, [slow], max_tokens=4).tokens

    token_ids = (*slow.token_ids, *(token.id for token in answer[:-1]))
    positions = np.array(slow.positions_between(0, len(token_ids)))
    whole = Prompt(token_ids, slow.images, slow.mm_positions, b"cold", positions)
    assert len(answer) == 4
    assert_same(answer[-1:], Run(engine, [whole], max_tokens=1).tokens[0])
