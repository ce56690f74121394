"""No caller's text begins a line of the log, or reaches a terminal as a control character."""

import json
import logging

import pytest

from foveal.cli.serve import logs
from foveal.config.settings import ServerSettings
from tests.api.apps import App

FORGERY = "a\nFORGED\rFORGED\x1b[2J\x7f\x85FORGED\u2028FORGED\u202e"


@pytest.fixture
def read_log(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    levels = {name: logging.getLogger(name).level for name in (None, "foveal")}
    yield lambda: capsys.readouterr().err.splitlines()
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_messages_and_tracebacks_keep_a_callers_text_inside_their_lines(read_log, log_format):
    logs.configure(ServerSettings(log_format=log_format))
    app = App()

    def fail(trace):
        raise ValueError(FORGERY) from KeyError(FORGERY)

    app.backend.admit = fail
    assert app.chat().status_code == 500
    logging.getLogger("library").error("It said %s", FORGERY)
    lines = read_log()
    assert sum("FORGED" in line for line in lines) >= 2
    assert all(line.isprintable() for line in lines)
    assert not [line for line in lines if line.lstrip().startswith("FORGED")]
    if log_format == "json":
        assert json.loads(lines[-1])["message"] == f"It said {FORGERY}"


def test_a_path_or_an_id_cannot_forge_a_field(read_log):
    logs.configure(ServerSettings())
    App().get("/a%20200%20id=forged%0A%1B", headers={"X-Request-Id": "b id=forged"})
    (line,) = read_log()
    _, _, level, method, path, status, *fields = line.split()
    assert (level, method, path, status) == ("INFO", "GET", "/a%20200%20id%3Dforged%0A%1B", "404")
    assert "id=forged" not in fields


def test_a_refusals_line_names_its_field_and_the_callers_trace(read_log):
    logs.configure(ServerSettings())
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    App().request("POST", "/v1/chat/completions", json={"messages": [1]}, headers=headers)
    App().chat(headers={"traceparent": "00-a id=forged"})
    refused, answered = read_log()
    assert {f"trace_id={trace_id}", "param=messages[0]"} < set(refused.split())
    assert "trace_id" not in answered


def test_no_engine_is_up_while_it_loads():
    assert 'engine_up{model_name="echo"} 0.0' in App().get("/metrics").text
