"""/rerank and /score with an embedding model, which scores by cosine."""

import cohere
import httpx
import pytest

from tests.helpers import data_url, encoded, image, picture
from tests.pooling_models import DOCUMENT, QUERY
from tests.servers import error_of, site

PHOTO = picture(1)
TEXTS = ["the sea", "a cat on the table", "the lazy dog"]


@pytest.fixture
def cosine(embedder_reference):
    def of(query, document):
        embed = embedder_reference.embed
        is_text = isinstance(document, str)
        vector = embed(DOCUMENT + document) if is_text else embed("<|image|>", document)
        return pytest.approx(float(embed(QUERY + query) @ vector), abs=2e-5)

    return of


def post(server, path="/v1/rerank", **body):
    return server.http.post(path, json=body)


def test_coheres_clients_get_the_best_documents_first(embedder, cosine):
    with httpx.Client(trust_env=False) as direct:
        options = {"api_key": "none", "base_url": embedder.url, "httpx_client": direct}
        request = {"model": "tiny", "query": "a cat", "documents": TEXTS}
        best = cohere.ClientV2(**options).rerank(**request, top_n=2).results
        every = cohere.Client(**options).rerank(**request, return_documents=True).results
    scores = [result.relevance_score for result in every]
    assert scores == sorted(scores, reverse=True)
    assert scores == [cosine("a cat", TEXTS[result.index]) for result in every]
    assert [result.document.text for result in every] == [TEXTS[r.index] for r in every]
    assert [result.index for result in best] == [result.index for result in every[:2]]


@pytest.mark.parametrize(
    "document", [{"content": [image(PHOTO)]}, [image(PHOTO)], {"image": data_url(encoded(PHOTO))}]
)
def test_a_document_may_be_an_image(embedder, cosine, document):
    (result,) = post(embedder, "/rerank", query="a cat", documents=[document]).json()["results"]
    expected = {"index": 0, "relevance_score": cosine("a cat", PHOTO), "document": {"text": None}}
    assert result == expected


def test_a_query_may_be_an_image_and_is_fetched_once(embedder):
    visits = []
    with site(lambda request: visits.append(request) or (200, {}, encoded(PHOTO))) as url:
        documents = ["the sea", {"content": [image(PHOTO)]}]
        body = {"query": {"image": url}, "documents": documents, "return_documents": False}
        best, _ = post(embedder, **body, truncate=True).json()["results"]
    assert best == {"index": 1, "relevance_score": pytest.approx(1)}
    assert len(visits) == 1


def test_pairs_are_scored_in_their_order(embedder, cosine):
    def scores(path, **body):
        return [item["score"] for item in post(embedder, path, **body).json()["data"]]

    assert scores("/score", text_1="a", text_2=TEXTS) == [cosine("a", text) for text in TEXTS]
    each = scores("/v1/score", queries=["a", "b"], documents=TEXTS[:2])
    assert each == [cosine("a", TEXTS[0]), cosine("b", TEXTS[1])]
    photo = {"content": [image(PHOTO)]}
    assert scores("/score", data_1="a", data_2=photo) == [cosine("a", PHOTO)]


def test_each_side_is_cut_to_its_own_tokens(embedder, cosine, embedder_reference):
    def count(text):
        return len(embedder_reference.tokenizer.tokenize(text))

    reply = post(
        embedder,
        query="a cat on the table",
        documents=["the sea" + " and the dog" * 200],
        max_tokens_per_query=count("a cat"),
        max_tokens_per_doc=count("the sea"),
    )
    assert reply.json()["results"][0]["relevance_score"] == cosine("a cat", "the sea")
    long = {"documents": ["the dog " * 9000 + "on the sea"], "truncate": "START"}
    reply = post(embedder, query="a cat", max_tokens_per_doc=count(" the sea"), **long)
    assert reply.json()["results"][0]["relevance_score"] == cosine("a cat", " the sea")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/rerank", {"documents": ["a"]}, "query: is missing"),
        ("/rerank", {"query": "a", "documents": []}, "documents: is empty"),
        ("/rerank", {"query": "a", "documents": ["b", 3]}, "documents[1]: must be a string"),
        ("/rerank", {"query": "a", "documents": ["b", "z" * 400]}, "documents[1]: the prompt has"),
        (
            "/rerank",
            {"query": "a", "documents": ["b"], "rank_fields": ["c"]},
            "rank_fields: is not",
        ),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, "2 queries for 3 documents"),
        ("/score", {"text_1": "a", "queries": "a", "items": "b"}, "cannot be used with queries"),
        ("/score", {"text_1": "a"}, "documents: is missing"),
    ],
)
def test_a_bad_request_is_a_400(embedder, path, body, words):
    assert words in error_of(post(embedder, path, **body), 400)["message"]
