"""Reads the options that say how a video's frames are sampled: `fps` and `num_frames`."""

from collections.abc import Mapping

from foveal.errors import RequestError
from foveal.utils import validation

MAX_SAMPLED_FRAMES = 2048
_UNSET = -1  # as in vLLM


def read_video_options(value: object, param: str) -> dict[str, float]:
    """Returns the sampling options in `media_io_kwargs`."""
    modalities = validation.present(value, param)
    video = validation.present(modalities.pop("video", {}), f"{param}.video")
    unsupported = [name for name, options in modalities.items() if options]
    unsupported += [name for name in video if name not in ("fps", "num_frames")]
    if unsupported:
        raise validation.unknown_name(unsupported[0], "video, with fps or num_frames", param)
    return read_sampling(video, f"{param}.video")


def read_sampling(fields: Mapping[str, object], param: str) -> dict[str, float]:
    """Returns whichever of `fps` and `num_frames` an object sets."""
    options: dict[str, float] = {}
    fps = fields.get("fps", _UNSET)
    if fps != _UNSET:
        options["fps"] = _read_fps(fps, f"{param}.fps")
    num_frames = fields.get("num_frames", _UNSET)
    if num_frames != _UNSET:
        options["num_frames"] = validation.integer(
            num_frames, f"{param}.num_frames", 1, MAX_SAMPLED_FRAMES
        )
    return options


def merge_sampling(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    """Returns the options of both. Where both set one, the fewer frames win."""
    merged = dict(first)
    for name, value in second.items():
        merged[name] = min(value, merged.get(name, value))
    return merged


def _read_fps(value: object, param: str) -> float:
    """Reads a rate, or a list that has it once for each video, as qwen-vl-utils writes."""
    items = validation.one_or_many(value, param)
    rates = {validation.number(rate, name, 0.0001, 1000) for rate, name in items}
    if len(rates) != 1:
        raise RequestError(
            "must be one rate for all of the videos. Send a number.",
            param=param,
            code="invalid_value",
        )
    return rates.pop()
