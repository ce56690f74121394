"""Both routes for decisions through their own clients, and describe-image --choice."""

import csv
import json

import ollama
import pytest
from openai.types import Decision

from tests.helpers import data_url, document, encoded, picture, video
from tests.servers import error_of, run_foveal

PNG = encoded(picture())
IMAGE = {"type": "input_image", "image_url": data_url(PNG)}
INPUT = [{"role": "user", "content": [IMAGE, {"type": "input_json", "data": {"é": [1]}}]}]
PREDICATE = {"type": "predicate", "name": "damaged", "instructions": "Damaged?"}
CHOICE = {
    "type": "choice",
    "instructions": "What?",
    "choices": [{"value": "mug", "description": "It has a handle."}, {"value": "true"}],
}
SCORE = {"type": "score", "instructions": "How?", "levels": [{"label": n} for n in "xyz"]}


def post(server, **fields):
    return server.http.post("/v1/decisions", json={"input": INPUT, "questions": [CHOICE]} | fields)


def probabilities(answer):
    return [entry.probability for entry in answer.probabilities]


def test_both_routes_give_the_same_odds_in_their_own_shapes(server):
    reply = server.client.decisions.create(
        model="tiny", input=INPUT, questions=[PREDICATE, CHOICE, SCORE]
    )
    predicate, choice, score = Decision.model_validate(reply.to_dict()).answers
    assert (predicate.name, choice.name) == ("damaged", None)
    assert choice.choice == max(choice.probabilities, key=lambda entry: entry.probability).value
    assert sum(probabilities(score)) == pytest.approx(1)
    assert score.score == pytest.approx(sum(e.value * e.probability for e in score.probabilities))
    assert 0 < score.confidence < max(probabilities(score))

    questions = {
        "p": {"type": "noul", "instructions": "Damaged?"},
        "c": CHOICE | {"criteria": {"mug": "It has a handle.", "true": None}},
        "s": {"type": "score", "instructions": "How?", "criteria": list("xyz")},
    }
    client = ollama.Client(server.url, trust_env=False)
    other = client.systemone(model="tiny", state={"é": [1]}, images=[PNG], questions=questions)
    client.close()
    assert other.answers["p"].noul == pytest.approx(predicate.probability, abs=1e-4)
    odds = [*other.answers["c"].probabilities.values(), *other.answers["s"].probabilities.values()]
    assert odds == pytest.approx(probabilities(choice) + probabilities(score), abs=1e-4)
    assert other.answers["s"].legend == {"0": "x", "1": "y", "2": "z"}
    assert (other.usage.input_tokens, other.usage.output_tokens) == (reply.usage.input_tokens, 3)


def test_an_answer_does_not_depend_on_the_other_questions(server):
    many = CHOICE | {"choices": [{"value": True}, *({"value": str(n)} for n in range(40))]}
    alone = Decision.model_validate(post(server).json())
    among = Decision.model_validate(post(server, questions=[many, CHOICE] * 20).json())
    assert among.answers[0].probabilities[0].value is True
    assert len(set(probabilities(among.answers[0]))) > 20
    for answer in among.answers[1::2]:
        assert probabilities(answer) == pytest.approx(probabilities(alone.answers[0]), abs=1e-4)
    assert among.usage.input_tokens_details.cached_tokens > 0
    apart = Decision.model_validate(post(server, prompt_cache_key="mine").json())
    assert apart.usage.input_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"questions": []}, "questions"),
        ({"questions": [PREDICATE] * 401}, "questions"),
        ({"questions": [CHOICE | {"choices": [{"value": "a"}]}]}, "questions[0].choices"),
        ({"questions": [CHOICE | {"choices": [{"value": "a"}] * 2}]}, "questions[0].choices"),
        ({"questions": [CHOICE | {"choices": [{"value": 1}]}]}, "questions[0].choices[0].value"),
        (
            {"questions": [PREDICATE | {"instructions": [IMAGE | {"image_url": "data:,x"}]}]},
            "questions[0].instructions[0].image_url",
        ),
        ({"input": "word " * 5000}, "input"),
        ({"input": None}, "input"),
        ({"stream": True}, "stream"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    assert error_of(post(server, **fields), 400)["param"] == param


def test_a_folder_is_sorted_into_results_and_a_table(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.pdf").write_bytes(document([picture(1)]))
    (tmp_path / "c.mp4").write_bytes(video(2))

    def run(*flags):
        usual = ["describe-image", ".", "--server", server.url, "-o", "r.jsonl", "--csv", "t.csv"]
        return run_foveal(*usual, "--choice", "cat", *flags, cwd=tmp_path, text=True)

    done = run("--choice", "=dog")
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    rows.sort(key=lambda row: row["source"])
    table = list(csv.DictReader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == len(table) == 3
    for row, line in zip(rows, table, strict=True):
        odds = row["probabilities"]
        assert row["text"] == max(odds, key=odds.get) == line["text"].lstrip("'")
        assert float(line["probability.=dog"]) == pytest.approx(odds["=dog"], abs=1e-6)
    assert "another choice" in run("--choice", "bird").stderr
    assert "--temperature has no effect" in run("--choice", "=dog", "--temperature", 0).stderr
