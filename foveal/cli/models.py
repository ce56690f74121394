"""List the model families that can be served."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.processors.base import VisionFamily
    from foveal.processors.native import FAMILIES

    rows = [("Family", "Takes", "model_type in config.json")]
    for family in FAMILIES:
        takes = "images" if issubclass(family, VisionFamily) else "text"
        rows.append((family.title, takes, ", ".join(family.model_types)))
    width = max(len(title) for title, _, _ in rows)
    for title, takes, model_types in rows:
        print(f"{title:{width}}  {takes:6}  {model_types}")
    print("\nNot mixtures of experts, quantised weights, or checkpoints that need remote code.")
    return 0
