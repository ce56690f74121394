import json

import pytest

from foveal.cli.bench.load import Outcome
from foveal.cli.bench.report import summarise
from tests.helpers import SAMPLES, ask
from tests.servers import run_foveal, site


def bench(url, *flags):
    done = run_foveal("bench", url, *flags, "--json", text=True)
    assert done.stderr == ""
    return json.loads(done.stdout), done.returncode


def test_the_figures():
    outcomes = [
        Outcome(2, [1, 2, 5], 7, None),
        Outcome(0, [3], None, None),
        Outcome(9, [99], 9, "x"),
    ]
    summary = summarise(outcomes, 2)
    assert summary["first_token_seconds"] == {"p50": 2, "p90": 2.8, "p99": 2.98, "max": 3}
    assert (summary["inter_token_seconds"]["p50"], summary["inter_token_seconds"]["max"]) == (2, 3)
    assert summary["output_token_seconds"]["max"] == 4 / 6
    assert (summary["images_per_second"], summary["tokens_per_second"]) == (1, 4)
    assert summary["failures"] == {"x": 1}


def test_generated_pictures_are_all_new(server):
    hits = server.metric("encoder_cache_hits_total")
    flags = ["--num-requests", 5, "--concurrency", 2, "--max-tokens", 6, "--image-size", "90x60"]
    summary, status = bench(f"{server.url}/v1/", *flags)
    counts = [summary[f"{name}_per_second"] * summary["seconds"] for name in ("images", "tokens")]
    assert (status, counts) == (0, pytest.approx([5, 30]))
    assert server.metric("encoder_cache_hits_total") == hits


def test_the_sample_file_runs(server):
    done = run_foveal("bench", server.url, "--requests", SAMPLES / "requests.jsonl", text=True)
    assert done.stdout.startswith("4 requests in")
    assert (done.returncode, "0 failed" in done.stdout, "p99" in done.stdout) == (0, True, True)


def test_a_refusal_is_a_failure(server, tmp_path):
    lines = [{"body": {"messages": ask("Hi."), "max_tokens": 2}}, {"messages": ask("Hi."), "n": 0}]
    (path := tmp_path / "r.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-16")
    summary, status = bench(server.url, "--requests", path, "--num-requests", 4)
    assert (status, summary["failures"]) == (
        1,
        {"400: n: must be a whole number from 1 to 128.": 2},
    )


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(b"", "no finish reason"), (b'data: {"error": {"message": "Fell."}}\n\n', "Fell.")],
)
def test_a_cut_stream_is_a_failure(ending, cause):
    begun = b'data: {"choices": [{"index": 0, "delta": {"content": "A"}}]}\n\n'
    with site(lambda _: (200, {"Content-Type": "text/event-stream"}, begun + ending)) as url:
        summary, status = bench(url, "--model", "any", "--num-requests", 1)
    assert (status, summary["tokens_per_second"]) == (1, 0)
    assert cause in next(iter(summary["failures"]))


def test_a_line_separator_in_the_text_does_not_end_an_event():
    event = {"choices": [{"delta": {"content": "a\u2028b"}, "finish_reason": "stop"}]}
    body = f": hello\n\ndata: {json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode()
    with site(lambda _: (200, {"Content-Type": "text/event-stream"}, body)) as url:
        summary, status = bench(url, "--model", "any", "--num-requests", 1)
    assert (status, summary["failures"]) == (0, {})


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "did not list a model (404"),
        (["--requests", SAMPLES / "request.json"], "one JSON object on each line"),
        (["--requests", SAMPLES / "requests.jsonl", "--detail", "low"], "for generated images"),
        (["--image-size", "640"], "such as 640x480"),
    ],
)
def test_a_run_that_cannot_start_says_why(flags, advice):
    with site(lambda _: (404, {}, b"")) as url:
        done = run_foveal("bench", url, *flags, text=True)
    assert (done.returncode, advice in done.stderr) == (1, True), done.stderr
