import json

import pytest

from tests.helpers import ask, image, picture
from tests.servers import run_foveal

CHATS = {f"chat {seed}": ask(image(picture(seed)), "What?") for seed in range(4)}


def line(custom_id, messages, url="/v1/chat/completions"):
    body = {"model": "tiny", "messages": messages, "max_tokens": 12, "ignore_eos": True}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


@pytest.fixture
def run(tmp_path, server):
    def run(lines, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        where = flags or ("--server", server.url)
        done = run_foveal("run-batch", "-i", "in.jsonl", "-o", "out", *where, cwd=tmp_path)
        return done, [json.loads(row) for row in (tmp_path / "out").read_text().splitlines()]

    return run


def texts(rows):
    bodies = [(row["custom_id"], row["response"]["body"]) for row in rows if not row["error"]]
    return sorted((name, body["choices"][0]["message"]["content"]) for name, body in bodies)


def test_each_line_gets_its_answer_or_its_own_error(run, server, tiny_model):
    bad = ["{", line("chat 0", ask("Twice.")), line("a", [], "/v1/moderations"), line("b", [])]
    lines = [*map(line, CHATS, CHATS.values()), "", *bad]
    done, rows = run(lines, "--model", tiny_model, "--served-model-name", "tiny")
    assert texts(rows) == [(name, server.say(chat)) for name, chat in CHATS.items()]
    assert sorted(row["error"]["line"] for row in rows if row["error"]) == [6, 7, 8, 9]
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, b"4 answered, 4 failed.")


def test_a_cut_file_resumes_with_nothing_lost_or_doubled(run, tmp_path):
    lines = [*map(line, CHATS, CHATS.values()), line("late", [])]
    _, whole = run(lines)
    saved = (tmp_path / "out").read_text()
    (tmp_path / "out").write_text(saved[: saved.rindex('"choices"')])
    done, rows = run([line("late", ask("Mended.")), *reversed(lines[:-1])])
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, b"2 answered, 3 done before.")
    assert texts(rows)[:-1] == texts(whole)
    assert len(rows) == 5


def test_an_answer_to_a_request_that_has_changed_is_kept_and_named(run):
    _, before = run([line("a", ask("One."))])
    done, after = run([line("a", ask("Two."))])
    assert after == before
    assert done.returncode == 1
    assert b"custom_id 'a'" in done.stderr


def test_embeddings_and_scores_are_answered_as_their_routes_answer(run, embedder):
    bodies = {
        "/v1/embeddings": {"input": ["a", "b"]},
        "/v1/rerank": {"query": "a", "documents": ["b", "a"]},
        "/v1/score": {"queries": "a", "documents": ["b", "a"]},
    }
    lines = [
        json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body})
        for url, body in bodies.items()
    ]
    done, rows = run(lines, "--server", embedder.url)
    replies = {row["custom_id"]: row["response"]["body"] for row in rows}
    direct = embedder.http.post("/v1/embeddings", json=bodies["/v1/embeddings"]).json()
    assert done.returncode == 0
    assert replies["/v1/embeddings"]["data"][1]["embedding"] == pytest.approx(
        direct["data"][1]["embedding"], abs=1e-5
    )
    assert [result["index"] for result in replies["/v1/rerank"]["results"]] == [1, 0]
    assert [score["index"] for score in replies["/v1/score"]["data"]] == [0, 1]
