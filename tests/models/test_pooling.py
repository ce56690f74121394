"""Embeddings and scores equal transformers', through the Python API and in the engine alone."""

import asyncio
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from foveal import AsyncModel, ConfigError, Model, RequestError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.messages import EngineCoreRequest
from foveal.engine.runner import memory
from foveal.engine.startup import start_engine
from foveal.kernels import checks
from foveal.protocol.openai.pooling import read_input
from foveal.protocol.prompt import Prompt
from foveal.service.input_processor import InputProcessor, load_processor
from foveal.service.pooling.prompts import as_pair, with_prompt
from foveal.service.trace import Trace
from tests import pooling_models, zoo
from tests.engines import make_prompts
from tests.helpers import ask, encoded, image, picture
from tests.pooling_models import (
    INSTRUCTION,
    JUDGE,
    NO,
    QUERY,
    YES,
    PoolingReference,
    assert_close,
    unit,
)
from tests.servers import Server, error_of

PHOTO = picture(1, (48, 32))
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
LONG = "The quick brown fox jumps over the lazy dog. " * 4


def chatml(system, user):
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n"
    return f"{turns}<|im_start|>assistant"  # Jinja drops the last newline of the tiny template


class Pooler:
    """An engine in this process, and the processor that goes with it."""

    def __init__(self, folder, **settings):
        self.settings = Settings(**{"model": folder, "device": "cpu"} | settings)
        checkpoint = Checkpoint.of(self.settings)
        self.processor = load_processor(self.settings, checkpoint)
        self.engine, self.ready = start_engine(self.settings, checkpoint)
        self.steps = []

    def prompts(self, *inputs, query=None, **options):
        chats = [read_input(one, "input") for one in inputs]
        if query:
            chats = [as_pair(read_input(query, "query"), chat) for chat in chats]

        async def build():
            inputs = InputProcessor(self.settings, self.processor)
            prompts = []
            for chat in chats:
                chat = with_prompt(chat, self.processor.pooling, **options)
                prepared = await inputs.prepare(chat, lambda _: None, Trace())
                prompts += await inputs.build_prompts(prepared, 4096, Trace())
            await inputs.aclose()
            return prompts

        return asyncio.run(build())

    def run(self, prompts):
        """Returns each one's last output, and notes which of them end in each step."""
        for number, prompt in enumerate(prompts):
            self.engine.add_request(EngineCoreRequest.for_pooling(number, prompt, parent_id=-2))
        outputs = {}
        while self.engine.has_work:
            ended = {o.request_id: o for o in self.engine.step().outputs if o.is_last}
            outputs |= ended
            self.steps += [list(ended)] if ended else []
        return [outputs[number] for number in range(len(prompts))]

    def embed(self, prompts):
        return [unit(output.vector) for output in self.run(prompts)]


def test_qwen3_vl_embeds_its_reference_prompt_in_chunks_and_from_the_cache(tmp_path):
    folder = pooling_models.qwen3_vl_embedding(tmp_path)
    reference = PoolingReference(folder)
    pooler = Pooler(folder, max_num_batched_tokens=24)
    prompts = pooler.prompts(LONG, {"image": PHOTO, "text": "a cat"})
    prompts += pooler.prompts("a cat", instruction="Find it.")
    expected = [
        reference.embed(chatml(INSTRUCTION, LONG)),
        reference.embed(chatml(INSTRUCTION, f"{IMAGE}a cat"), PHOTO),
        reference.embed(chatml("Find it.", "a cat")),
    ]
    assert_close(pooler.embed(prompts), expected)
    again = pooler.run(prompts)
    assert all(output.num_cached_tokens for output in again)
    assert_close([unit(output.vector) for output in again], expected)


def test_a_text_model_gets_its_prompt_and_its_last_token_without_a_template(tmp_path):
    folder = pooling_models.qwen3_embedding(tmp_path)
    pooler = Pooler(folder)
    vectors = pooler.embed(pooler.prompts("a cat") + pooler.prompts("a cat", prompt=QUERY))
    assert_close(vectors, list(map(PoolingReference(folder).embed, ["a cat", f"{QUERY}a cat"])))

    (plain,) = pooler.prompts("a cat")
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    pooler.processor = load_processor(replace(pooler.settings, chat_template=template))
    assert pooler.prompts("a cat")[0].token_ids == plain.token_ids


@pytest.mark.slow
def test_a_conversation_is_refused_where_no_template_would_part_its_turns(tmp_path):
    turns = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    with Server(pooling_models.qwen3_embedding(tmp_path)) as server:
        assert server.http.post("/v1/embeddings", json={"messages": turns[:1]}).is_success
        reply = server.http.post("/v1/embeddings", json={"messages": turns})
    assert "needs a chat template" in error_of(reply, 400)["message"]


def test_without_its_files_qwen3_vl_gets_the_prompts_of_its_makers_scripts(tmp_path):
    folder = zoo.qwen_vl(tmp_path, "qwen3_vl")
    reference = PoolingReference(folder, transformers.AutoModelForImageTextToText)
    overrides = {"classifier_from_token": [NO, YES]}
    limits = {"min_pixels": 256, "max_pixels": 3200}  # the tiny processor's own
    pooler = Pooler(folder, hf_overrides=overrides, mm_processor_kwargs=limits)
    (output,) = pooler.run(pooler.prompts({"image": PHOTO, "text": "Tom"}, query="a cat"))
    instruction = "Given a search query, retrieve relevant candidates that answer the query."
    user = f"<Instruct>: {instruction}<Query>:a cat\n<Document>:{IMAGE}Tom"
    score = torch.tensor(output.vector[0] - output.vector[1]).sigmoid()
    assert score == pytest.approx(reference.score(f"{chatml(JUDGE, user)}\n", PHOTO), abs=1e-5)

    pooler.settings = replace(pooler.settings, hf_overrides=None, runner="pooling")
    pooler.processor = load_processor(pooler.settings)
    (prompt,) = pooler.prompts("a cat")
    assert reference.tokenizer.decode(prompt.token_ids) == chatml(INSTRUCTION, "a cat")


# transformers leaves the file of an additional template open.
@pytest.mark.filterwarnings("ignore:unclosed file .*reranker.jinja:ResourceWarning")
def test_a_reranker_scores_each_pair_by_its_own_template(tmp_path):
    folder = pooling_models.qwen3_vl_reranker(tmp_path)
    reference = PoolingReference(folder, transformers.AutoModelForImageTextToText)

    def expected(before, document, *images):
        text = f"{before}[document]{document}<|im_start|>assistant"
        return pytest.approx(reference.score(text, *images), abs=1e-5)

    with Model(Settings(model=folder, device="cpu", max_model_len=120)) as model:
        ranked = model.rerank("a cat", ["the sea", PHOTO, "a dog"], instruction="Pets.")
        (by_photo,) = model.rerank(encoded(PHOTO), ["a dog"])
        (cut,) = model.rerank("a", ["z" * 500], truncate=True)
        assert model.rerank("a cat", iter(["the sea", PHOTO]), top_n=1, instruction="Pets.")
        with pytest.raises(RequestError, match=r"documents\[1\]: the prompt has"):
            model.rerank("a", ["b", "z" * 500])
        with pytest.raises(RequestError, match=r"cannot embed\. It scores"):
            model.embed("a cat")
    asked = "[system]Pets.[query]a cat"
    scores = [expected(asked, "the sea"), expected(asked, IMAGE, PHOTO), expected(asked, "a dog")]
    assert [one.score for one in ranked] == [scores[one.index] for one in ranked]
    assert ranked[0].score > ranked[1].score > ranked[2].score
    assert by_photo.score == expected(f"[query]{IMAGE}", "a dog", PHOTO)
    num_fixed = len(reference.tokenizer("[query]a[document]<|im_start|>assistant").input_ids)
    assert cut.score == expected("[query]a", "z" * (120 - num_fixed))


def test_a_reranker_whose_template_shows_no_pair_is_refused(tmp_path):
    folder = zoo.text_only(tmp_path, "qwen3")
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    for source in (None, template):  # its own would show any role, in a prompt that means nothing
        with pytest.raises(ConfigError, match="roles query and document"):
            load_processor(Settings(model=folder, convert="classify", chat_template=source))


@pytest.fixture(scope="module")
def gemma(embedder_folder):
    return Pooler(embedder_folder, max_num_batched_tokens=32, encoder_cache_bytes=1)


def test_a_prompt_longer_than_a_step_has_one_to_itself(gemma, embedder_reference):
    texts = ["a", "the sea", LONG, "b", "c"]
    gemma.steps.clear()
    assert_close(gemma.embed(gemma.prompts(*texts)), list(map(embedder_reference.embed, texts)))
    assert gemma.steps == [[0, 1, 3, 4], [2]]


def test_a_prompts_tiles_stay_until_it_is_computed(gemma, embedder_reference):
    """The encoder cache has no room, and each step encodes a part of one tile."""
    gemma.engine.runner.encoder_runner.slicer.seconds = 0
    photos = [picture(1), picture(2)]
    prompts = gemma.prompts({"content": ["the sea", *map(image, photos)]}, {"image": photos[1]})
    expected = [
        embedder_reference.embed("the sea<|image|><|image|>", *photos),
        embedder_reference.embed("<|image|>", photos[1]),
    ]
    assert_close(gemma.embed(prompts), expected)


def test_a_vector_that_is_not_finite_fails_alone(gemma, embedder_reference, monkeypatch):
    table = gemma.engine.runner.model.embed_tokens
    monkeypatch.setattr(table, "weight", table.weight.index_fill(0, torch.tensor(5), torch.nan))
    bad, good = gemma.run([Prompt((5, 6)), *gemma.prompts("a cat")])
    assert bad.error.code == "request_failed"
    assert_close(unit(good.vector), embedder_reference.embed("a cat"))


def test_the_audio_tower_is_not_loaded(gemma):
    model = gemma.engine.runner.encoder_runner.encoder._model
    assert model.audio_tower is None


def test_float16_is_refused_on_any_device(embedder_folder):
    with pytest.raises(ConfigError, match="overflows in --dtype float16"):
        Pooler(embedder_folder, dtype="float16")


def test_rounded_weights_give_nearly_the_same_vector(embedder_folder, embedder_reference):
    pooler = Pooler(embedder_folder, quantization="int8")
    (vector,) = pooler.embed(pooler.prompts({"image": PHOTO, "text": LONG}))
    assert 0.99 < vector @ embedder_reference.embed(f"<|image|>{LONG}", PHOTO) < 0.9999999


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="it needs Triton's interpreter"
)
def test_a_gpu_gives_the_same_vectors_while_it_runs_ahead(
    embedder_folder, embedder_reference, gemma, monkeypatch
):
    from tests.pretend_gpu import pretend_gpu

    monkeypatch.setattr(checks, "_compare", lambda *_: None)
    monkeypatch.setattr(memory, "_GPU_LIMITS", replace(memory._GPU_LIMITS, max_num_pixels=128))
    chats = [ask(image(PHOTO), "a"), ask(LONG[:40])]
    prompts = make_prompts(gemma.processor, *chats, max_image_tokens=2)
    expected = gemma.embed(prompts)
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_image_tokens": 2}
    with pretend_gpu(num_multiprocessors=2):
        pooler = Pooler(
            embedder_folder, device="cuda", dtype="float32", kv_cache_tokens=512, **small
        )
        assert pooler.engine.async_scheduling
        vectors = pooler.embed(prompts)
    assert_close(vectors, expected, 1e-4)


@pytest.mark.slow
def test_two_ranks_give_the_same_vectors(embedder_folder, embedder_reference, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(PHOTO))

    async def embed():
        settings = Settings(model=embedder_folder, device="cpu", tensor_parallel_size=2)
        async with AsyncModel(settings) as model:
            one = model.embed(LONG, input_type="query", dimensions=8)
            return await asyncio.gather(one, model.embed([tmp_path / "a.png", "a.png"]))

    one, both = asyncio.run(embed())
    assert_close(one, unit(embedder_reference.embed(QUERY + LONG)[:8]))
    expected = [embedder_reference.embed("<|image|>", PHOTO), embedder_reference.embed("a.png")]
    assert_close(both, expected)
