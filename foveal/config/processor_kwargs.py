"""Reads `mm_processor_kwargs`, which limits the size of images and sets the sampling of videos."""

from collections.abc import Mapping
from dataclasses import dataclass

from foveal.config.image_limits import LIMIT_NAMES, read_limits
from foveal.config.video_options import MAX_SAMPLED_FRAMES, read_sampling
from foveal.utils import validation

_VIDEO_NAMES = ("fps", "num_frames", "do_sample_frames")


@dataclass(frozen=True)
class ProcessorKwargs:
    image_limits: dict[str, int]
    video_options: dict[str, float]

    def flatten(self) -> dict[str, float]:
        """Returns one mapping, which `read_processor_kwargs` reads back unchanged."""
        return {**self.image_limits, **self.video_options}


def read_processor_kwargs(value: object, param: str) -> ProcessorKwargs:
    """Sorts the fields by modality. As in transformers, each may be nested under its own."""
    image_fields = validation.present(value, param)
    video_fields = {name: image_fields.pop(name) for name in _VIDEO_NAMES if name in image_fields}

    videos_param = f"{param}.videos_kwargs"
    video_fields |= validation.present(image_fields.pop("videos_kwargs", {}), videos_param)
    _check_names(video_fields, _VIDEO_NAMES, "fps or num_frames", videos_param)

    for group in ("images_kwargs", "size"):
        image_fields |= validation.present(image_fields.pop(group, {}), f"{param}.{group}")
    remedy = "min_pixels, max_pixels, size, max_soft_tokens, fps or num_frames"
    _check_names(image_fields, LIMIT_NAMES, remedy, param)

    return ProcessorKwargs(
        image_limits=read_limits(image_fields, param),
        video_options=_read_video_fields(video_fields, param),
    )


def _read_video_fields(fields: Mapping[str, object], param: str) -> dict[str, float]:
    options = read_sampling(fields, param)
    samples = validation.boolean(fields.get("do_sample_frames", True), f"{param}.do_sample_frames")
    if not samples and not options:
        return {"num_frames": MAX_SAMPLED_FRAMES}  # every frame
    return options


def _check_names(
    fields: Mapping[str, object], names: tuple[str, ...], remedy: str, param: str
) -> None:
    unsupported = [name for name in fields if name not in names]
    if unsupported:
        raise validation.unknown_name(unsupported[0], remedy, param)
