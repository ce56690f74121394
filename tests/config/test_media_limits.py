"""How the limits on images and videos bear on each other."""

import dataclasses

import pytest

from foveal.config.settings import Settings
from foveal.errors import ConfigError


@pytest.mark.parametrize(
    ("keywords", "num_images", "num_videos"),
    [
        ({}, 128, 8),
        ({"limit_mm_per_prompt": 2}, 2, 8),
        ({"limit_mm_per_prompt": "0"}, 0, 0),
        ({"limit_mm_per_prompt": '{"image": 0}'}, 0, 0),
        ({"limit_mm_per_prompt": '{"image": 0, "video": 1}'}, 0, 1),
        ({"limit_mm_per_prompt": '{"video": 0}'}, 128, 0),
        ({"limit_mm_per_prompt": 0, "limit_videos_per_prompt": 8}, 0, 8),
    ],
)
def test_turning_images_off_keeps_only_the_videos_asked_for(keywords, num_images, num_videos):
    settings = Settings(**keywords)
    assert settings.limit_mm_per_prompt == num_images
    assert settings.limit_videos_per_prompt == num_videos
    assert settings.takes_media == bool(num_images or num_videos)
    assert dataclasses.replace(settings) == settings


def test_a_negative_count_of_videos_is_refused():
    with pytest.raises(ConfigError, match="--limit-mm-per-prompt must be"):
        Settings(limit_mm_per_prompt={"video": -1})
