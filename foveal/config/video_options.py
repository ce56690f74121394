"""Reads `media_io_kwargs`, which says how a video's frames are sampled."""

from foveal.errors import RequestError, quoted
from foveal.utils import validation

MAX_SAMPLED_FRAMES = 2048


def read_video_options(value: object, param: str) -> dict[str, float]:
    """Returns any `fps` and `num_frames`. As in vLLM, -1 leaves one unset."""
    given = validation.present(value, param)
    video = validation.present(given.pop("video", {}), f"{param}.video")
    for name in [*(n for n, v in given.items() if v), *video.keys() - {"fps", "num_frames"}]:
        raise RequestError(
            f"{quoted(name)} is not supported. Use video, with fps or num_frames.",
            param=param,
            code="unsupported_parameter",
        )
    options: dict[str, float] = {}
    if video.get("fps", -1) != -1:
        options["fps"] = validation.number(video["fps"], f"{param}.video.fps", 0.0001, 1000)
    if (count := video.get("num_frames", -1)) != -1:
        own = f"{param}.video.num_frames"
        options["num_frames"] = validation.integer(count, own, 1, MAX_SAMPLED_FRAMES)
    return options
