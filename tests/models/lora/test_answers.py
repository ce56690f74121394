"""Adapters that share a batch with their base each give PEFT's answers."""

import shutil
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch

from foveal import Sampling
from foveal.engine.messages import EngineCoreRequest
from tests import zoo
from tests.engine.test_on_a_gpu import pretend_gpu, start  # noqa: F401
from tests.engines import Run, assert_all_same, assert_same, make_engine, make_prompts
from tests.helpers import ask, image, matrix, picture
from tests.loras import Trained, edit_weights, read_lora, train
from tests.models.loading.writers import write_pair
from tests.models.test_pooling import PHOTO, Pooler
from tests.models.test_sharding import sharded_engine  # noqa: F401
from tests.pooling_models import PoolingReference, assert_close, unit

pytest.importorskip("peft")

PATTERNS = {"rank_pattern": {"q_proj": 2, "up_proj": 13}, "alpha_pattern": {r"1\.mlp\.\w+": 3}}
OPTIONS = {
    "whole": {"seed": 0},
    "patterns": {"seed": 1, "use_rslora": True, **PATTERNS},
    "decoder": {"seed": 2, "target_modules": r".*text_model.*\.[qv]_proj"},
    "values": {"seed": 3, "target_modules": r".*text_model.*\.v_proj", "r": 16},
    "connector": {"seed": 4, "pattern": "connector"},
}
PICTURE = 1  # of a Case's chats


@pytest.fixture(scope="module")
def trained(cases, tmp_path_factory):
    @cache
    def make(name, family="idefics3"):
        return Trained(cases(family), tmp_path_factory.mktemp(name), **OPTIONS[name])

    return make


@pytest.fixture(scope="module")
def engine(cases):
    """It has fewer slots than there are adapters."""
    return cases("idefics3").engine(enable_lora=True, max_loras=3, max_num_batched_tokens=64)


@pytest.mark.parametrize(
    "family", matrix(zoo.BUILDERS, quick=["qwen3_5", "gemma4", "glm4v", "qwen2_5_vl"])
)
def test_every_layer_of_every_family_on_two_ranks(trained, sharded_engine, family):  # noqa: F811
    adapter = trained("whole", family)
    case = adapter.case
    engine = sharded_engine(case, 2, enable_lora=True)
    run = Run(engine, [case.prompts[PICTURE], adapter.prompt(PICTURE)], max_tokens=2)
    assert_same(run.tokens[0], case.plain[PICTURE][:2])
    adapter.check(run.tokens[1], PICTURE)
    with pytest.raises(AssertionError):
        assert_same(*run.tokens, tolerance=0.01)


def test_adapters_and_their_base_share_steps_and_take_turns_at_the_slots(engine, trained):
    adapters = [trained(name) for name in OPTIONS]
    case = adapters[0].case
    asked = [(adapter, index) for index in (0, PICTURE, 3) for adapter in adapters]
    prompts = [adapter.prompt(index) for adapter, index in asked]
    batches = []
    replay = engine.runner.graphs.replay

    def note(inputs, metadata):
        batches.append(set(inputs["lora_slots"].tolist()) if "lora_slots" in inputs else {0})
        return replay(inputs, metadata)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.runner.graphs, "replay", note)
        run = Run(engine, [*prompts, *case.prompts[:2]], max_tokens=4)
        few = Run(engine, [*prompts[:3], case.prompts[0]], max_tokens=4)
    for (adapter, index), tokens in zip(asked, run.tokens, strict=False):
        adapter.check(tokens, index)
    assert_all_same(few, [*run.tokens[:3], case.plain[0]])
    assert {0, 1, 2, 3} in batches
    # The graphs' buffers still hold the last step's slots.
    assert_all_same(Run(engine, case.prompts[:4], max_tokens=4), case.plain[:4])


def test_the_caches_share_only_what_two_adapters_compute_alike(engine, trained):
    def run(lora):
        prompt = replace(trained("whole").case.prompts[4], salt=b"caches", lora=lora)
        stats = Run(engine, [prompt], max_tokens=1).stats
        return stats.prefix_hits > 0, stats.encoder_hits > 0

    assert run(None) == (False, False)
    assert run(trained("decoder").lora) == (False, True)
    assert run(trained("connector").lora) == (False, False)
    assert run(trained("whole").lora) == (False, False)
    assert run(trained("whole").lora)[0]
    reloaded = read_lora(trained("whole").folder, trained("whole").case.folder)
    assert run(reloaded) == (False, False)


def test_a_paused_tile_keeps_its_adapter_while_others_are_encoded(engine, trained, monkeypatch):
    slicer = engine.runner.encoder_runner.slicer
    monkeypatch.setattr(slicer, "seconds", 0)  # every layer is a slice
    adapters = [trained("whole"), trained("patterns")]
    prompts = [replace(adapter.prompt(PICTURE), salt=b"turns") for adapter in adapters]
    engine.add_request(EngineCoreRequest(-1, prompts[0], Sampling(max_tokens=1)))
    for _ in range(3):
        engine.step()
    (paused,) = slicer._tasks.values()
    engine.runner.encoder_runner.encoder.encode([prompts[0].tiles[0].tile])  # with no adapter
    assert not paused.dead
    run = Run(engine, prompts, max_tokens=4)
    for adapter, tokens in zip(adapters, run.tokens, strict=True):
        adapter.check(tokens, PICTURE)


def test_an_adapter_that_changes_on_disk_fails_alone(engine, trained, tmp_path):
    adapter = trained("whole")
    folder = shutil.copytree(adapter.folder, tmp_path / "changing")
    lora = read_lora(folder, adapter.case.folder)
    edit_weights(folder, lambda tensors: {key: 2 * value for key, value in tensors.items()})
    changed = [replace(adapter.prompt(index), lora=lora) for index in (0, PICTURE)]
    run = Run(engine, [*changed, adapter.prompt(0)], max_tokens=4)
    for outputs in run.outputs[:2]:
        assert "The adapter changing has been changed" in str(outputs[-1].error)
    adapter.check(run.tokens[2], 0)


@pytest.mark.parametrize("name", matrix(["awq", "fp8", "gptq", "NVFP4"], quick=["awq"]))
def test_a_quantised_base_gives_pefts_answer_on_its_dequantised_weights(cases, tmp_path, name):
    case = cases("qwen2")
    packed, plain = write_pair(case.folder, tmp_path, name)
    adapter = Trained(case, tmp_path / "adapter", plain, pattern="proj")
    prompt = replace(case.prompts[0], lora=read_lora(adapter.folder, packed))
    engine = make_engine(packed, enable_lora=True)
    assert engine.runner.precision.schemes
    adapter.check(Run(engine, [prompt], max_tokens=4).tokens[0], 0, tolerance=4e-4)


def test_weights_that_are_rounded_at_load_give_the_merged_adapters_answer_or_nearly(trained):
    adapter = trained("whole")
    case = adapter.case
    _, (expected,) = adapter.reference.generate(adapter.reference.inputs(case.chats[0]), 1)

    def measure_error(engine, prompt):
        ((token,),) = Run(engine, [prompt], max_tokens=1, top_logprobs=20).tokens
        return sum(abs(value - expected[token_id]) for token_id, value in token.top_logprobs)

    engine = case.engine(enable_lora=True, quantization="int8")
    merged = measure_error(make_engine(adapter.folder, quantization="int8"), case.prompts[0])
    assert measure_error(engine, adapter.prompt(0)) < 2 * merged
    assert measure_error(engine, case.prompts[0]) > 4 * merged


def test_an_embedding_model_takes_adapters(embedder_folder, embedder_reference, tmp_path):
    reference = train(PoolingReference(embedder_folder), tmp_path)
    pooler = Pooler(embedder_folder, enable_lora=True)
    lora = read_lora(tmp_path, embedder_folder)
    text, photo = pooler.prompts("a cat", {"content": [image(PHOTO)]})
    outputs = pooler.run([replace(text, lora=lora), text, replace(photo, lora=lora)])
    placeholder = reference.processor.image_token
    expected = [
        reference.embed("a cat"),
        embedder_reference.embed("a cat"),
        reference.embed(placeholder, PHOTO),
    ]
    assert_close([unit(output.vector) for output in outputs], expected)


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="it needs Triton's interpreter"
)
def test_tritons_graphs_on_a_pretend_gpu(trained, pretend_gpu, monkeypatch):  # noqa: F811
    case = trained("whole", "qwen2_5_vl").case
    look, why = make_prompts(case.processor, ask(image(picture(1, (40, 24))), "This?"), ask("Why?"))
    prompts = [replace(look, lora=trained("whole", "qwen2_5_vl").lora), why]
    reference = case.engine(kernels="reference", enable_lora=True)
    expected = Run(reference, prompts, max_tokens=3).tokens
    with pretend_gpu() as card:
        engine, ready = start(case.folder, monkeypatch, enable_lora=True, max_loras=1)
        assert "triton kernels, decode graphs" in ready.summary
        card.num_replays = 0
        run = Run(engine, prompts, max_tokens=3)
    assert_all_same(run, expected)
    assert card.num_replays
