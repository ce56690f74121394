"""/v1/embeddings and Cohere's /embed, on a real server and against transformers."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import av
import cohere
import httpx
import numpy as np
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.helpers import (
    ask,
    data_url,
    document,
    encoded,
    file,
    image,
    picture,
    say,
    video,
    video_part,
    wait_until,
)
from tests.pooling_models import CONTEXT, DOCUMENT, QUERY, assert_close, unit
from tests.servers import error_of, site

PHOTO = picture(1)
URL = data_url(encoded(PHOTO))
LONG = "The quick brown fox jumps over the lazy dog. " * 5  # many windows long
TOO_LONG = "a the " * 400  # each word is one token


def post(server, **body):
    return server.http.post("/v1/embeddings", json=body)


def embed(server, **body):
    response = post(server, **body)
    assert response.status_code == 200, response.text
    return [item["embedding"] for item in response.json()["data"]]


def text(value):
    return {"type": "text", "text": value}


@pytest.fixture
def reference(embedder_reference):
    return embedder_reference


def test_openais_client_gets_transformers_vectors_in_order(embedder, reference):
    texts = ["a cat", LONG, "", "Größe 北极"]
    reply = embedder.client.embeddings.create(model="tiny", input=texts)  # it asks for base64
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    assert_close([item.embedding for item in reply.data], list(map(reference.embed, texts)))
    assert reply.usage.prompt_tokens == sum(map(len, reference.tokenizer(texts).input_ids))


def test_langchains_client_gets_the_same(embedder, reference):
    with httpx.Client(trust_env=False) as direct:
        model = OpenAIEmbeddings(
            model="tiny",
            base_url=f"{embedder.url}/v1",
            api_key="none",
            check_embedding_ctx_length=False,
            http_client=direct,
        )
        assert_close(model.embed_documents(["a", "b"]), list(map(reference.embed, "ab")))


def test_a_mixed_batch_gives_each_input_its_vector_alone(embedder, reference):
    other = picture(2, (40, 120))
    inputs = [
        {"content": [text("Left: "), image(PHOTO), text(" right: "), image(other)]},
        LONG,
        {"image": URL},
        "a cat",
    ]
    expected = [
        reference.embed("Left: <|image|> right: <|image|>", PHOTO, other),
        reference.embed(LONG),
        reference.embed("<|image|>", PHOTO),
        reference.embed("a cat"),
    ]
    assert_close(embed(embedder, input=inputs), expected)


def test_more_images_than_one_batch_keep_their_order(embedder):
    inputs = [{"image": data_url(encoded(picture(i % 5)))} if i % 7 else "a" for i in range(45)]
    vectors = embed(embedder, input=inputs, max_image_tokens=4)
    assert_close(vectors, vectors[:35] + vectors[:10])
    assert len({round(vector[0], 4) for vector in vectors}) == 6


def test_a_shared_prefix_is_computed_again_and_a_tile_is_not(embedder, reference):
    photo = picture(11)
    hits = embedder.metric("encoder_cache_hits_total")
    for ending in ("the sea", "a table"):
        vectors = embed(embedder, input=[{"content": [image(photo), text(LONG + ending)]}])
        assert_close(vectors, [reference.embed(f"<|image|>{LONG}{ending}", photo)])
    assert embedder.metric("encoder_cache_hits_total") == hits + 1


@pytest.mark.parametrize(
    "body",
    [
        {"messages": ask(image(PHOTO), "a cat")},
        {"messages": [ask(image(PHOTO), "a cat")]},
        {"input": ask(image(PHOTO), "a cat")},
        {"input": [{"content": [image(PHOTO), text("a cat")]}]},
        {"input": {"content": [image(PHOTO), text("a cat")]}},
        {"input": [{"text": "a cat", "image": URL}]},
        {"input": [{"text": "a cat", "image": URL.partition(",")[2], "video": None}]},
    ],
)
def test_each_servers_way_to_send_an_image_gives_one_vector(embedder, reference, body):
    assert_close(embed(embedder, **body), [reference.embed("<|image|>a cat", PHOTO)])


def test_a_link_is_fetched_and_a_string_that_looks_like_one_is_text(embedder, reference):
    with site(lambda _: (200, {}, encoded(PHOTO))) as url:
        as_image = embed(embedder, input=[url], modality="image")
        as_text = embed(embedder, input=[url])
    assert_close(as_image + as_text, [reference.embed("<|image|>", PHOTO), reference.embed(url)])


def test_a_documents_pages_make_one_vector(embedder, reference):
    pages = [picture(3), picture(4)]
    vectors = embed(embedder, input=[{"content": [file(document(pages, "TIFF"))]}])
    assert_close(vectors, [reference.embed("<|image|><|image|>", *pages)])


@pytest.mark.parametrize(
    ("fields", "options"),
    [({}, {}), ({"fps": 0.4}, {"fps": 0.4}), ({"num_frames": 2}, {"fps": 10, "max_frames": 2})],
)
def test_a_video_is_sampled_as_its_processor_does(embedder, reference, fields, options):
    data = video(55, draw=lambda number: picture(number, (64, 48)))
    with av.open(io.BytesIO(data)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    facts = {"total_num_frames": 55, "fps": 10, "duration": 5.5}
    expected = reference.embed("<|video|>", videos=[frames], video_metadata=[facts], **options)
    body = {"input": [{"content": [video_part(data)]}], "mm_processor_kwargs": fields}
    assert_close(embed(embedder, **body), [expected])


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"input_type": "query"}, QUERY),
        ({"input_type": "search_document"}, DOCUMENT),
        ({"task": "retrieval.query"}, QUERY),
        ({"task": "retrieval.passage"}, DOCUMENT),
        ({"task": "separation"}, "group: "),
        ({"input_type": "classification"}, ""),
        ({"instruction": "find: "}, "find: "),
    ],
)
def test_the_input_type_chooses_the_checkpoints_prompt(embedder, reference, fields, prompt):
    assert_close(embed(embedder, input="a cat", **fields), [reference.embed(f"{prompt}a cat")])


def test_a_prompt_goes_only_before_an_input_that_has_text(embedder, reference):
    inputs = [{"image": URL}, {"image": URL, "text": "a"}]
    expected = [
        reference.embed("<|image|>", PHOTO),
        reference.embed(f"{DOCUMENT}<|image|>a", PHOTO),
    ]
    assert_close(embed(embedder, input=inputs, input_type="document"), expected)


def test_a_special_token_in_text_stays_text(embedder, reference):
    typed = "a <|image|> and an <eos>"
    reply = post(embedder, input=typed).json()
    spelled = reference.tokenizer(typed, split_special_tokens=True).input_ids
    assert reply["usage"]["prompt_tokens"] == len(spelled)
    assert_close([reply["data"][0]["embedding"]], embed(embedder, input=spelled))


def test_token_ids_are_taken_only_if_they_are_surely_this_models(embedder, reference):
    token_ids = reference.tokenizer("a cat").input_ids
    assert_close(embed(embedder, input=[token_ids]), [reference.embed("a cat")])
    error = error_of(post(embedder, input=[token_ids[1:-1]]), 400)
    assert "check_embedding_ctx_length=False" in error["message"]
    reply = post(embedder, input=token_ids[1:-1], add_special_tokens=False).json()
    assert reply["usage"]["prompt_tokens"] == len(token_ids) - 2


def test_fewer_dimensions_are_normalised_again(embedder, reference):
    assert_close(embed(embedder, input="a", dimensions=8), [unit(reference.embed("a")[:8])])
    raw = reference.run("a").last_hidden_state[0].mean(0)
    assert_close(embed(embedder, input="a", normalized=False), [raw])


def test_the_encodings_hold_the_same_vector(embedder):
    (floats,) = embed(embedder, input="a")
    (halves,) = embed(
        embedder, input="a", encoding_format="base64", embed_dtype="float16", endianness="big"
    )
    assert_close(np.frombuffer(base64.b64decode(halves), ">f2"), floats, 1e-3)
    bits = "".join("1" if value >= 0 else "0" for value in floats)
    packed = [int(bits[i : i + 8], 2) for i in range(0, 48, 8)]
    assert embed(embedder, input="a", embedding_type="ubinary") == [packed]
    assert embed(embedder, input="a", embedding_type="binary") == [[n - 128 for n in packed]]


def test_a_text_may_fill_the_context_and_not_pass_it(embedder, reference):
    num_markers = len(reference.tokenizer("z").input_ids) - 1
    full = "z" * (CONTEXT - num_markers)
    assert post(embedder, input=full).json()["usage"]["prompt_tokens"] == CONTEXT
    error = error_of(post(embedder, input=["a", f"{full}z"]), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")


@pytest.mark.parametrize(
    ("fields", "length", "keeps_end"),
    [
        ({"truncate": True}, CONTEXT, False),
        ({"truncate_prompt_tokens": -1}, CONTEXT, False),
        ({"truncate_prompt_tokens": 20}, 20, False),
        ({"truncate_prompt_tokens": 20, "truncation_side": "left"}, 20, True),
    ],
)
def test_truncation_keeps_the_markers(embedder, reference, fields, length, keeps_end):
    first, *middle, last = token_ids = reference.tokenizer(TOO_LONG + "dog").input_ids
    kept = middle[2 - length :] if keeps_end else middle[: length - 2]
    expected = embed(embedder, input=[first, *kept, last])
    assert_close(embed(embedder, input=TOO_LONG + "dog", **fields), expected)
    assert_close(embed(embedder, input=token_ids, **fields), expected)


def test_truncation_keeps_the_prompt_and_the_image(embedder):
    body = {"input": [{"image": URL, "text": TOO_LONG}], "input_type": "query"}
    reply = post(embedder, **body, truncate=True).json()
    assert reply["usage"]["prompt_tokens"] == CONTEXT
    error = error_of(post(embedder, **body, truncate_prompt_tokens=100), 400)
    assert "cannot be cut to 100 tokens" in error["message"]


AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "is missing"),
        ({"input": []}, "input", "is empty"),
        ({"input": ["a", {}]}, "input[1]", "has nothing in it"),
        ({"input": ["a", None]}, "input[1]", "is missing"),
        ({"input": [[1, "a"]]}, "input[0]", "whole number"),
        ({"input": [[9999]], "add_special_tokens": False}, "input[0]", "unknown id"),
        ({"input": "a", "messages": ask("a")}, "messages", "cannot be used with input"),
        ({"messages": ["a"]}, "messages[0]", "must be a list"),
        ({"input": [{"text": "a", "videos": ["b"]}]}, "input[0].videos", "not supported"),
        ({"input": "a", "images": ["b"]}, "images", "not supported"),
        ({"input": [["a", "b"]]}, "input[0]", "inside a list"),
        ({"input": "a", "prompt_name": "querry"}, "input_type", "query, document"),
        ({"input": "data:image/png;base64,AAAA"}, "input", '{"image": URL}'),
        ({"input": "z" * 400}, "input", "set truncate to true"),
        ({"input": [{"audio": "AAAA"}]}, "input[0].audio", "audio is not supported"),
        ({"messages": [say("user", AUDIO)]}, "messages[0].content[0].type", "input_audio"),
        ({"input": [{"image": data_url(b"RIFF0000WAVEfmt ")}]}, "input[0].image", "audio"),
        ({"input": [image(PHOTO)]}, "input[0].type", '{"content": [parts]}'),
        ({"input": ["a", {"image": data_url(b"<html>")}]}, "input[1].image", "HTML page"),
        ({"input": [{"image": "http://10.0.0.1/a.png"}]}, "input[0].image", "allowed"),
        ({"input": [{"content": [image(PHOTO)] * 3}]}, "input[0]", "the limit is 2"),
        ({"input": ["a" * 1000] * 2001}, "input", "--max-text-chars"),
        ({"input": "a", "dimensions": 49}, "dimensions", "from 1 to 48"),
        ({"input": "a", "input_type": "querry"}, "input_type", "query, document, Clustering"),
        ({"input": "a", "task": "query", "instruction": "b"}, "instruction", "Send one"),
        ({"input": [1], "input_type": "query"}, "input_type", "token ids"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "float, base64"),
        ({"input": "a", "late_chunking": True}, "late_chunking", "not supported"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens", "token ids"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_place(embedder, body, param, words):
    error = error_of(post(embedder, **body), 400)
    assert error["param"] == param
    assert words in error["message"]


def test_each_kind_of_model_says_what_it_can_do(embedder, server):
    for stream in (False, True):
        error = embedder.refusal(ask("Hello."), stream=stream)
        assert error["code"] == "unsupported_task"
        assert "/v1/embeddings" in error["message"]
    assert "/v1/chat/completions" in error_of(post(server, input="a"), 400)["message"]
    rerank = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert error_of(rerank, 400)["code"] == "unsupported_task"


def test_a_short_request_is_not_kept_behind_a_large_one(embedder):
    with ThreadPoolExecutor() as threads:
        large = threads.submit(embed, embedder, input=[LONG] * 600)
        wait_until(lambda: embedder.metric("num_requests_running"), 20)
        assert embedder.metric("num_requests_waiting") == 0
        embed(embedder, input="a cat")
        assert not large.done()
        assert len(large.result()) == 600


def test_coheres_clients_get_the_same_vectors(embedder, reference):
    with httpx.Client(trust_env=False) as direct:
        options = {"api_key": "none", "base_url": embedder.url, "httpx_client": direct}
        client = cohere.ClientV2(**options)
        texts = client.embed(
            model="tiny",
            texts=["a cat"],
            input_type="search_query",
            embedding_types=["float", "ubinary"],
            output_dimension=16,
        )
        images = client.embed(model="tiny", images=[URL], input_type="image")
        both = [{"content": [image(PHOTO), text("a")]}]
        mixed = client.embed(model="tiny", inputs=both, input_type="search_document")
        cut = client.embed(model="tiny", texts=[TOO_LONG], input_type="image", max_tokens=9)
        older = cohere.Client(**options).embed(model="tiny", texts=["a"], input_type="search_query")
        with pytest.raises(cohere.BadRequestError, match="int8"):
            client.embed(model="tiny", texts=["a"], input_type="image", embedding_types=["int8"])
    assert_close(texts.embeddings.float_, [unit(reference.embed(f"{QUERY}a cat")[:16])])
    assert len(texts.embeddings.ubinary[0]) == 2
    assert_close(images.embeddings.float_, [reference.embed("<|image|>", PHOTO)])
    assert_close(mixed.embeddings.float_, [reference.embed(f"{DOCUMENT}<|image|>a", PHOTO)])
    assert cut.meta.billed_units.input_tokens == 9
    assert_close(older.embeddings, [reference.embed(f"{QUERY}a")])
