"""List the model types that can be served."""

import argparse

from foveal.config.families import FAMILIES, GENERIC_TYPES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    rows = [("model_type", "Takes", "Backend", "Family")]
    for family in FAMILIES:
        takes = "images" if family.vision_adapter else "text"
        title = f"{family.title}, which only embeds" if family.is_bidirectional else family.title
        rows += [(name, takes, "native", title) for name in family.model_types]
    rows += [(name, "images", "generic", "") for name in GENERIC_TYPES]
    width = max(len(name) for name, *_ in rows)
    for name, takes, backend, title in rows:
        print(f"{name:{width}}  {takes:6}  {backend:7}  {title}".rstrip())
    print(
        "\nmodel_type is in a checkpoint's config.json. Any other that takes images is tried on\n"
        "the generic backend, and served only if it agrees with its own forward pass.\n"
        "Weights may be quantised as FP8, AWQ, GPTQ, NVFP4 or compressed-tensors. Checkpoints\n"
        "that need remote code are refused."
    )
    return 0
