"""List the model types that can be served, the models in the cache, and those of a server."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from foveal.cli import asking
from foveal.cli.terminal import escaped
from foveal.config.families import FAMILIES, GENERIC_TYPES, NATIVE_TYPES

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo

    from foveal.cli.client.http import Target

_NOTES = """
model_type is in a checkpoint's config.json. Any other that takes images is tried on
the generic backend, and served only if it agrees with its own forward pass.
Weights may be quantised as FP8, AWQ, GPTQ, NVFP4 or compressed-tensors. Checkpoints
that need remote code are refused."""

Row = Sequence[str]


def configure(parser: argparse.ArgumentParser) -> None:
    asking.add_server(parser, "Also list a running server's models.")
    parser.set_defaults(run=run, model=None)


def run(args: argparse.Namespace) -> int:
    server = asking.read_server(args, server_side=())
    _print_table(("model_type", "Takes", "Backend", "Family", "For example"), _list_types())
    print(_NOTES)
    cached = _list_cached()
    if cached:
        print()
        _print_table(("In the cache", "Size", "model_type", "Backend"), cached)
    if server:
        from foveal.cli.loop import run_to_end

        served = run_to_end(_list_served(server))
        print()
        _print_table(("On the server", "State", "Capabilities", "Adapter of"), served)
    return 0


def _list_types() -> list[Row]:
    rows: list[Row] = []
    for family in FAMILIES:
        takes = "images" if family.vision_adapter else "text"
        title = f"{family.title} (embeds)" if family.is_bidirectional else family.title
        for name, example in zip(family.model_types, family.examples, strict=True):
            rows.append((name, takes, "native", title, example))
    return rows + [(name, "images", "generic", "", "") for name in GENERIC_TYPES]


def _list_cached() -> list[Row]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repos = scan_cache_dir().repos
    except CacheNotFound:
        return []
    models = [repo for repo in repos if repo.repo_type == "model"]
    return sorted((_describe_cached(repo) for repo in models), key=lambda row: row[0].lower())


def _describe_cached(repo: "CachedRepoInfo") -> Row:
    files = {  # by their paths, as a subfolder may have a config.json too
        str(file.file_path.relative_to(revision.snapshot_path)): file.file_path
        for revision in repo.revisions
        for file in revision.files
    }
    try:
        model_type = str(json.loads(files["config.json"].read_bytes())["model_type"])
    except (OSError, ValueError, LookupError, TypeError):
        model_type = ""
    backend = ""
    if not any(name.endswith(".safetensors") for name in files):
        backend = "no safetensors weights"
    elif model_type in NATIVE_TYPES:
        backend = "native"
    elif model_type in GENERIC_TYPES:
        backend = "generic"
    return repo.repo_id, f"{repo.size_on_disk / 1e9:.2f} GB", model_type, backend


async def _list_served(server: "Target") -> list[Row]:
    from foveal.cli.client.http import connect
    from foveal.cli.client.readiness import list_models

    async with connect(server) as http:
        models = await list_models(http)
    return [(one.name, one.state, ", ".join(one.capabilities), one.parent) for one in models]


def _print_table(heading: Row, rows: list[Row]) -> None:
    table = [[escaped(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
