"""The manual says what the code does. `python -m tests.test_docs` rewrites the settings' tables."""

import argparse
import re
from dataclasses import fields

import pytest

from foveal.api.openai.requests import UNSUPPORTED
from foveal.cli import serve
from foveal.cli.flags import describe_setting
from foveal.cli.serve.vllm_flags import NO_EFFECT_OPTIONS, NO_EFFECT_SWITCHES, REFUSED
from foveal.config.settings import ServerSettings, Settings, flag
from tests.api.openai.test_vllm_fields import FIELDS
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "samples/README.md"])
SETTINGS_PAGE = ROOT / "docs/settings.md"


def with_current_tables(page):
    def table(settings):
        rows = ["| Flag | Meaning |", "| --- | --- |"]
        for setting in fields(settings):
            usage = f"{flag(setting.name)} {setting.metadata['kind'].metavar}".strip()
            rows.append(f"| `{usage.replace('|', ', ')}` | {describe_setting(setting)} |")
        return "\n".join(rows) + "\n"

    tables = map(table, [Settings, ServerSettings])
    return re.sub(r"(?m)^\| Flag \| Meaning \|\n(\|.*\n)*", lambda _: next(tables), page)


def test_the_settings_page_is_current():
    page = SETTINGS_PAGE.read_text()
    assert page.count("| Flag | Meaning |") == 2
    assert page == with_current_tables(page), "run python -m tests.test_docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_error_code_is_explained():
    source = "".join(path.read_text() for path in ROOT.glob("foveal/**/*.py"))
    codes = set(re.findall(r'code="(\w+)"', source))
    page = (ROOT / "docs/errors.md").read_text()
    assert len(codes) > 10
    assert {code for code in codes if f"`{code}`" not in page} == set()


def test_what_is_said_of_vllms_flags_and_fields_is_so():
    rows = re.findall(r"(?m)^\| (`.*?) \| (.*?) \|", (ROOT / "docs/from-vllm.md").read_text())
    said = {name: fate for names, fate in rows for name in re.findall(r"`(.*?)`", names)}
    parser = argparse.ArgumentParser()
    serve.configure(parser)
    fates = dict.fromkeys([*re.findall(r"--[\w-]+", parser.format_help()), *FIELDS], "Honoured")
    fates["--disable-uvicorn-access-log"] = "Honoured"
    idle = [*NO_EFFECT_SWITCHES, *NO_EFFECT_OPTIONS, "spaces_between_special_tokens"]
    unusual = dict.fromkeys([*idle, "user", "session_id"], "No effect")
    refused = [*REFUSED, *UNSUPPORTED.keys() & FIELDS.keys(), "add_special_tokens"]
    unusual |= dict.fromkeys(refused, "Refused")
    assert said == {name: fates.get(name) for name in said} | unusual


def test_every_metric_is_explained(server):
    server.say([{"role": "user", "content": "Hello."}])
    names = set(re.findall(r"# TYPE foveal:(\w+)", server.http.get("/metrics").text))
    page = (ROOT / "docs/operations.md").read_text()
    assert len(names) > 10
    assert {n for n in names if f"`{n}`" not in page and not n.endswith("_created")} == set()


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(with_current_tables(SETTINGS_PAGE.read_text()))
