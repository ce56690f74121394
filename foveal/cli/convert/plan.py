"""Decides which sources go into which output files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from foveal.cli.batch.inputs import STDIN, find_sources, identity
from foveal.cli.batch.skipped import Skipped
from foveal.cli.convert.figures import is_saved_figure
from foveal.cli.convert.report import is_report
from foveal.cli.files import check_writable
from foveal.errors import ConfigError
from foveal.protocol.chat import is_link

_SUFFIXES = {"markdown": ".md", "html": ".html", "json": ".json", "chunks": ".jsonl"}
_FORMS = {suffix: form for form, suffix in _SUFFIXES.items()}
_FORMS |= {".markdown": "markdown", ".txt": "markdown", ".htm": "html"}


@dataclass(frozen=True)
class Plan:
    form: str
    documents: dict[Path | None, list[str]]  # the sources of each file; None is standard output
    journal: Path | None  # where finished pages are kept
    is_folder: bool = False  # which keeps its journal even after a run without failures
    notes: tuple[str, ...] = ()  # about the files that the run leaves alone
    figures: Path | None = None  # the folder for their pictures
    report: Path | None = None


def make_plan(
    arguments: Sequence[str],
    output: str | None,
    form: str | None,
    figures: Path | None = None,
    report: Path | None = None,
) -> Plan:
    skipped = Skipped()
    names = _name_sources(arguments, skipped)
    if figures:
        names = {source: names[source] for source in names if not is_saved_figure(source, figures)}
    if not names:
        message = f"There are no images or PDFs in {', '.join(arguments)}. {skipped.describe([])}"
        raise ConfigError(message.rstrip())
    plan = replace(_plan_outputs(names, output, form), figures=figures, report=report)
    if figures:
        _make_folders([figures], f"--figures {figures}")
    if report:
        _check_report(report, [*names, *plan.documents, plan.journal])
    skipped_note = skipped.describe([*names, *plan.documents, report])
    return replace(plan, notes=(*plan.notes, skipped_note)) if skipped_note else plan


def _plan_outputs(names: dict[str, Path], output: str | None, form: str | None) -> Plan:
    if output is None or output == "-":
        return Plan(form or "markdown", {None: list(names)}, None)
    path = Path(output).expanduser()
    if path.suffix and not (path.is_dir() or output.endswith("/")):
        implied = _FORMS.get(path.suffix.lower())
        if not implied or form not in (None, implied):
            wanted = _SUFFIXES[form] if form else ".md, .html, .json or .jsonl"
            raise ConfigError(f"--output {output} has to end in {wanted}, or be a folder.")
        check_writable(path, "--output")
        return Plan(implied, {path: list(names)}, path.with_name(f".{path.name}.pages.jsonl"))
    form = form or "markdown"
    documents = _one_file_each(names, path, _SUFFIXES[form])
    folders = {target.parent for target in documents if target}
    _make_folders(folders | {path}, f"--output {output}")
    notes = tuple(_note_renamed_outputs(documents, names))
    return Plan(form, documents, path / ".pages.jsonl", is_folder=True, notes=notes)


def _make_folders(folders: Iterable[Path], option: str) -> None:
    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{option} cannot be made ({error.strerror}).") from None


def _check_report(report: Path, others: list[str | Path | None]) -> None:
    """Refuses a path where the report would cost another file."""
    check_writable(report, "--report")
    if identity(str(report)) in {identity(str(other)) for other in others if other}:
        raise ConfigError(f"--report {report} is also an input or an output; name another file.")
    if report.is_file() and not is_report(report):
        raise ConfigError(f"--report {report} exists, and is no report; name another file.")


def _note_renamed_outputs(
    documents: dict[Path | None, list[str]], names: dict[str, Path]
) -> Iterator[str]:
    """Names each output that is left behind, as b.md is when a b.jpg appears beside b.png."""
    successors: defaultdict[Path, list[str]] = defaultdict(list)
    for target, (source,) in documents.items():
        if target is None or target.exists():
            continue
        name = names[source]
        other_stem = name.name if target.stem == name.stem else name.stem
        successors[target.with_name(other_stem + target.suffix)].append(str(target))
    for former, targets in successors.items():
        if former not in documents and former.is_file():
            yield (
                f"note: {former} is kept, with any corrections, but is no longer updated. This run "
                f"writes {' and '.join(targets)}."
            )


def _name_sources(arguments: Sequence[str], skipped: Skipped) -> dict[str, Path]:
    """Returns each source with its name within the folder that it was found in."""
    found: dict[str, tuple[str, Path]] = {}
    for argument in arguments:
        top = os.path.expanduser(argument)
        for source in sorted(find_sources([argument], skipped), key=_counting_order):
            if source == STDIN or is_link(source):
                file_name = "" if source.startswith("data:") else Path(urlsplit(source).path).name
                name = Path(file_name if file_name.strip(".-") else "document")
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
    """Gives each source an output: a.pdf becomes a.md, or a.pdf.md beside an a.png."""
    stems = Counter(str(name.with_suffix("")).lower() for name in names.values())
    documents: dict[Path | None, list[str]] = {}
    for source, name in names.items():
        stem = name if stems[str(name.with_suffix("")).lower()] > 1 else name.with_suffix("")
        target = folder / f"{stem}{suffix}"
        if target in documents:
            raise ConfigError(
                f"{documents[target][0]} and {source} would both become {target}; convert them "
                "into two folders."
            )
        documents[target] = [source]
    return documents
