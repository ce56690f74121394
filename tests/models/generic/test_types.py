"""Every type that is listed as generic answers as transformers does."""

import pytest

from foveal.config.families import GENERIC_TYPES
from tests.helpers import matrix
from tests.models.generic.compare import assert_equals_transformers

# From GLM's processor.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.mark.parametrize("name", matrix([*GENERIC_TYPES, "pixtral"], quick=["pixtral"]))
def test_chunked_and_batched_answers_equal_transformers(shrunk, name):
    assert_equals_transformers(shrunk(name))
