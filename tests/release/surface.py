"""Lists the public surface, one fact on each line.

`python -m tests.release.surface > tests/release/surface.txt` records it for a release.
"""

import ast
import dataclasses
import inspect
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest.mock import MagicMock

from prometheus_client.parser import text_string_to_metric_families

import foveal
from foveal.api.app import create_app
from foveal.cluster import build_app
from foveal.config.settings import ServerSettings
from foveal.service.catalog.single import SingleModel
from tests import tiny
from tests.helpers import ROOT, SAMPLES, ask
from tests.servers import Server, run_foveal

PROTOCOL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
PRINT_LOOKUPS = """
import os, sys
def get(name, default=None, lookup=os.environ.get):
    if name.startswith("FOVEAL_"):
        print(name, file=sys.stderr)
    return lookup(name, default)
os.environ.get = get
from foveal.cli import main
main()
"""


def signature(name, function):
    """A new optional argument adds a line. Any other change alters an existing one."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.name != "self" and p.kind != p.VAR_POSITIONAL]
    required = ", ".join(p.name for p in named if p.default is p.empty)
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{name} is {'async' if is_async else 'callable'} with ({required})"
    for number, p in enumerate(named, 1):
        place = "keyword" if p.kind == p.KEYWORD_ONLY else f"argument {number}"
        yield f"{name} {place} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")


def python_names():
    yield from signature("cluster.build_app", build_app)
    for name in foveal.__all__:
        exported = getattr(foveal, name)
        yield from signature(name, exported)
        yield from (f"{name} extends {base.__name__}" for base in exported.__mro__[1:-1])
        if dataclasses.is_dataclass(exported):
            yield from (f"{name}.{f.name} is an attribute" for f in dataclasses.fields(exported))
        for member, value in vars(exported).items():
            if member.startswith("_") and member not in PROTOCOL_METHODS:
                continue
            if isinstance(value, property):
                yield f"{name}.{member} is an attribute"
            elif inspect.isfunction(value):
                yield from signature(f"{name}.{member}", value)


def help_text(*command):
    return run_foveal(*command, "--help", env={"COLUMNS": "500"}, text=True).stdout


def subcommands():
    return re.findall(r"(?m)^    ([a-z][\w-]+)", help_text())


def commands():
    yield from tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    for words in [[], *([name] for name in subcommands())]:
        command = " ".join(["foveal", *words])
        yield command
        for usage in re.findall(r"(?m)^  (-.*?)(?:  |$)", help_text(*words)):
            flags = re.findall(r"(?<!\S)--?[a-z][\w-]*", usage)
            yield from (f"{command} {flag}" for flag in flags)
            if (values := usage.split()[-1]).islower() and not values.startswith("-"):
                yield from (f"{command} {flags[-1]} {value}" for value in values.split("|"))


def variables():
    """The variables that each command looks up before these values stop it."""
    stoppers = {"MODEL": "/no/such/model", "URL": "http://[", "PORT": "0", "DEVICE": "cuda:99"}
    env = os.environ | {f"FOVEAL_{name}": value for name, value in stoppers.items()}
    for name in subcommands():
        inputs = [SAMPLES / "cat.png"] if name in ("describe-image", "render") else []
        command = [sys.executable, "-c", PRINT_LOOKUPS, name, *inputs]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        yield from (f"{name} {found}" for found in re.findall(r"(?m)^FOVEAL_\w+$", done.stderr))


def routes():
    for route in create_app(SingleModel(MagicMock(), ["any"]), ServerSettings()).routes:
        yield from (f"{method} {route.path}" for method in route.methods)


def error_codes():
    """Every string in the source that is passed as `code=` or assigned to `code`."""
    for path in Path(foveal.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.keyword(arg="code") | ast.Assign(targets=[ast.Name(id="code")]):
                    values = (n.value for n in ast.walk(node.value) if isinstance(n, ast.Constant))
                    yield from (v for v in values if isinstance(v, str) and v != "code")


def metrics(server):
    server.say(ask("Hello."))
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith("foveal:") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels}
            yield f"{family.name} {family.type} by {', '.join(sorted(labels))}"


def surface(server):
    kinds = {
        "python": python_names(),
        "command": commands(),
        "variable": variables(),
        "route": routes(),
        "error": error_codes(),
        "metric": metrics(server),
    }
    return [f"{kind}: {fact}" for kind, facts in kinds.items() for fact in sorted(set(facts))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(tiny.idefics3(Path(folder))) as running:
        print(*surface(running), sep="\n")
