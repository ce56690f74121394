"""Decides which sources go into which output files."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from foveal.cli.batch.inputs import STDIN, find_sources, identity
from foveal.cli.batch.skipped import Skipped
from foveal.cli.files import check_writable
from foveal.errors import ConfigError
from foveal.protocol.chat import is_link

_SUFFIXES = {"markdown": ".md", "html": ".html", "json": ".json"}
_FORMS = {suffix: form for form, suffix in _SUFFIXES.items()}
_FORMS |= {".markdown": "markdown", ".txt": "markdown", ".htm": "html"}


@dataclass(frozen=True)
class Plan:
    form: str
    documents: dict[Path | None, list[str]]  # the sources of each file; None is standard output
    journal: Path | None  # where finished pages are kept
    is_folder: bool = False  # which keeps its journal even after a run without failures
    skipped: str = ""  # a sentence about what else the inputs' folders hold


def make_plan(arguments: Sequence[str], output: str | None, form: str | None) -> Plan:
    skipped = Skipped()
    names = _name_sources(arguments, skipped)
    if not names:
        message = f"There are no images or PDFs in {', '.join(arguments)}. {skipped.describe([])}"
        raise ConfigError(message.rstrip())
    plan = _plan_outputs(names, output, form)
    return replace(plan, skipped=skipped.describe([*names, *plan.documents]))


def _plan_outputs(names: dict[str, Path], output: str | None, form: str | None) -> Plan:
    if output is None or output == "-":
        return Plan(form or "markdown", {None: list(names)}, None)
    path = Path(output).expanduser()
    if path.suffix and not (path.is_dir() or output.endswith("/")):
        implied = _FORMS.get(path.suffix.lower())
        if not implied or form not in (None, implied):
            wanted = _SUFFIXES[form] if form else ".md, .html or .json"
            raise ConfigError(f"--output {output} has to end in {wanted}, or in / for a folder.")
        check_writable(path, "--output")
        return Plan(implied, {path: list(names)}, path.with_name(f".{path.name}.pages.jsonl"))
    form = form or "markdown"
    documents = _one_file_each(names, path, _SUFFIXES[form])
    try:
        for folder in {target.parent for target in documents if target} | {path}:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--output {output} cannot be made ({error.strerror}).") from None
    return Plan(form, documents, path / ".pages.jsonl", is_folder=True)


def _name_sources(arguments: Sequence[str], skipped: Skipped) -> dict[str, Path]:
    """Returns each source with its name within the folder that it was found in."""
    found: dict[str, tuple[str, Path]] = {}
    for argument in arguments:
        top = os.path.expanduser(argument)
        for source in sorted(find_sources([argument], skipped), key=_counting_order):
            if source == STDIN or is_link(source):
                own = Path(urlsplit(source).path).name if source[:5] != "data:" else ""
                name = Path(own if own.strip(".-") else "document")
            else:
                name = Path(source).relative_to(top if os.path.isdir(top) else Path(source).parent)
            found.setdefault(identity(source), (source, name if name.name else Path("document")))
    return dict(found.values())


def _counting_order(source: str) -> list[str]:
    """Puts page-2.jpg before page-10.jpg."""
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", source.lower())
    ]


def _one_file_each(
    names: dict[str, Path], folder: Path, suffix: str
) -> dict[Path | None, list[str]]:
    """a.pdf becomes a.md, or a.pdf.md beside an a.png."""
    stems = Counter(str(name.with_suffix("")).lower() for name in names.values())
    documents: dict[Path | None, list[str]] = {}
    for source, name in names.items():
        stem = name if stems[str(name.with_suffix("")).lower()] > 1 else name.with_suffix("")
        if (target := folder / f"{stem}{suffix}") in documents:
            raise ConfigError(
                f"{documents[target][0]} and {source} would both become {target}; convert them "
                "into two folders."
            )
        documents[target] = [source]
    return documents
