"""A drafter that is wired wrongly only slows answers down, so its drafts are checked themselves."""

import json
import shutil
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig
from transformers.generation import candidate_generator

from foveal import ConfigError, Settings
from foveal.config.checkpoint import Checkpoint
from foveal.engine.scheduling.speculation import AcceptanceRate
from foveal.engine.startup import start_engine
from foveal.models.native import NativeLoader
from foveal.models.registry import open_model
from foveal.protocol.prompt import Prompt
from foveal.service.input_processor import load_processor
from tests.drafters import with_mtp_head, write_assistant
from tests.engine.test_speculation import answer, tokens_of
from tests.engines import Run, assert_all_same, assert_same, make_engine
from tests.models.loading.writers import write_pair

MTP = {"method": "mtp", "num_speculative_tokens": 3}
NUM_TOKENS = 24


class Round(NamedTuple):
    number: int  # of the prompt
    num_outputs: int
    draft: tuple[int, ...]
    hidden_states: torch.Tensor  # that came with each of its tokens


@pytest.fixture
def always_drafts(monkeypatch):
    monkeypatch.setattr(AcceptanceRate, "estimate_chances", lambda _, length: (1.0,) * length)
    monkeypatch.setattr(NativeLoader, "estimate_draft_cost", lambda *_: 0)


@pytest.fixture(scope="module")
def qwen(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    with_mtp_head(cases("qwen3_5").folder, folder)
    return folder


def record_rounds(engine, prompts, plain):
    """Notes the drafter's drafts, and verifies partly right ones instead, as it is random."""
    proposer = engine.runner.proposer
    propose, choose = proposer.propose, proposer.drafter.choose
    rounds, outputs = [], []

    def record_choice(output):
        token_ids, hidden_states = choose(output)
        outputs.append(hidden_states.cpu().clone())
        return token_ids, hidden_states

    def record(requests, caches):
        outputs.clear()
        proposals = propose(requests, caches)
        sequences = {request.request_id: request.sequence for request in requests}
        for row, (request_id, draft) in enumerate(proposals.items()):
            number = prompts.index(sequences[request_id].prompt)
            start = sequences[request_id].num_outputs
            hidden_states = torch.stack([output[row] for output in outputs[: len(draft)]])
            rounds.append(Round(number, start, draft, hidden_states))
            spoiled = [token.id ^ (i % 5 == 0) for i, token in enumerate(plain[number])]
            proposals[request_id] = tuple(spoiled[start : start + len(draft)])
        return proposals

    proposer.propose, proposer.drafter.choose = record, record_choice
    return rounds


def run_decoder(reference, chat, tokens):
    """Returns what transformers' decoder takes and gives for a chat and its answer."""
    inputs = reference.inputs(chat)
    output_ids = torch.tensor([[token.id for token in tokens]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], output_ids], 1)
    inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * output_ids], 1)
    del inputs["attention_mask"]
    seen = {}
    decoder = reference.model.get_decoder()
    reference.model.model.rope_deltas = None
    with decoder.register_forward_pre_hook(lambda _, __, kw: seen.update(kw), with_kwargs=True):
        output = reference.model(**inputs, output_hidden_states=True, return_shared_kv_states=True)
    return inputs["input_ids"], seen, output


def draft_plainly(head, model, decoded, length, draft):
    """Returns the head's output for each draft token after `length` tokens, given those before."""
    _, seen, output = decoded
    embeds = seen["inputs_embeds"][:, 1:length]
    hidden_states = output.hidden_states[-1][:, : length - 1]
    positions = seen["position_ids"]
    if positions is None:
        positions = torch.arange(length).expand(3, 1, -1)
    positions = positions[-3:, :, : length - 1]
    for token_id in draft:
        last = head(embeds, hidden_states, positions)[:, -1:]
        embeds = torch.cat([embeds, model.get_input_embeddings()(torch.tensor([[token_id]]))], 1)
        hidden_states = torch.cat([hidden_states, last], 1)
        positions = torch.cat([positions, positions[..., -1:] + 1], 2)
    return hidden_states[0, length - 1 :]


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", {"max_num_batched_tokens": 40}),
        ("qwen3_5_moe", {"kv_cache_tokens": 176, "max_model_len": 176}),
    ],
)
def test_mtp_drafts_are_those_of_a_plain_head(cases, tmp_path, always_drafts, name, settings):
    """With images, in a batch, after accepted and rejected drafts, and from the prefix cache."""
    case = cases(name)
    head = with_mtp_head(case.folder, tmp_path)
    engine = make_engine(tmp_path, speculative_config=MTP, **settings)
    assert engine.runner.graphs
    assert engine.runner.proposer.graphs
    prompts, plain = case.prompts[:3], case.plain[:3]
    rounds = record_rounds(engine, prompts, plain)
    runs = [Run(engine, prompts, max_tokens=NUM_TOKENS)]
    runs += [Run(engine, [prompt], max_tokens=NUM_TOKENS) for prompt in prompts]
    assert_all_same(runs[0], plain)
    assert runs[-1].num_steps < 0.7 * NUM_TOKENS
    if "kv_cache_tokens" in settings:
        assert runs[0].stats.preemptions
    else:
        assert all(run.stats.prefix_hits for run in runs[1:])

    model = case.reference.model
    decoded = [run_decoder(case.reference, *pair) for pair in zip(case.chats, plain, strict=False)]
    agreements = []
    for number, num_outputs, draft, hidden_states in rounds:
        length = len(prompts[number].token_ids) + num_outputs
        expected = draft_plainly(head, model, decoded[number], length, draft)
        torch.testing.assert_close(hidden_states, expected, atol=1e-3, rtol=0)
        agreements += (model.lm_head(expected).argmax(1) == torch.tensor(draft)).tolist()
    assert sum(agreements) > 0.7 * len(agreements) > 40  # the drafter's output head has four bits


@pytest.mark.parametrize(
    ("name", "format_name", "skip"),
    [("qwen3_5", "fp8", "embed|vis"), ("qwen3_5_moe", "modelopt mixed", r"embed|vis|gate\.|\.fc")],
)
def test_a_quantised_head_drafts_as_its_dequantised_twin(
    cases, tmp_path, always_drafts, name, format_name, skip
):
    """NVFP4 checkpoints leave `mtp.fc` dense, though their configs do not say so."""
    prompts = cases(name).prompts[:1]
    with_mtp_head(cases(name).folder, tmp_path / "source")
    first_outputs = []
    for folder in write_pair(tmp_path / "source", tmp_path, format_name, skip):
        engine = make_engine(folder, speculative_config=MTP)
        rounds = record_rounds(engine, prompts, cases(name).plain)
        Run(engine, prompts, max_tokens=3)
        first_outputs.append(rounds[0].hidden_states[0])
    torch.testing.assert_close(*first_outputs, atol=1e-3, rtol=0)


def draft_in_transformers(assistant, model, decoded, length, count):
    """Returns assisted generation's tokens, from the keys that the last token itself would see."""
    input_ids, _, output = decoded
    window = model.config.text_config.sliding_window
    firsts = {"full_attention": 0, "sliding_attention": max(0, length - window)}
    shared = {
        kind: tuple(half[:, :, firsts[kind] : length - 1] for half in halves)
        for kind, halves in output.shared_kv_states.items()
    }
    outputs = Mock(hidden_states=[output.hidden_states[-1][:, : length - 1]])
    outputs.shared_kv_states = shared
    assistant.generation_config.num_assistant_tokens = count
    generator = candidate_generator.SinglePositionMultiTokenCandidateGenerator(
        assistant, model.get_input_embeddings(), GenerationConfig(max_length=4096)
    )
    candidates, _ = generator.get_candidates(input_ids[:, :length], {}, outputs, False, 0)
    return tuple(candidates[0, length:].tolist())


@torch.no_grad()
@pytest.mark.parametrize("name", ["gemma4-small", "gemma4_unified"])
def test_an_assistants_drafts_are_those_of_transformers(cases, tmp_path, always_drafts, name):
    case = cases(name)
    options = {}
    if name == "gemma4-small":
        vocab_size = case.reference.model.config.text_config.vocab_size
        num_centroids = next(n for n in range(8, vocab_size) if vocab_size % n == 0)
        options = {"num_centroids": num_centroids, "centroid_intermediate_top_k": 2}
    assistant = write_assistant(
        case.folder, tmp_path, use_ordered_embeddings=bool(options), **options
    )
    engine = case.engine(speculative_config={"model": str(tmp_path), "num_speculative_tokens": 4})
    assert engine.runner.proposer.graphs
    prompts, plain = case.prompts[:2], case.plain[:2]
    rounds = record_rounds(engine, prompts, plain)
    assert_all_same(Run(engine, prompts, max_tokens=NUM_TOKENS), plain)

    model = case.reference.model
    decoded = [run_decoder(case.reference, *pair) for pair in zip(case.chats, plain, strict=False)]
    assert len({token_id for one in rounds for token_id in one.draft}) > 10
    for number, num_outputs, draft, _ in rounds:
        length = len(prompts[number].token_ids) + num_outputs
        assert draft == draft_in_transformers(assistant, model, decoded[number], length, len(draft))


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1, "top_p": 0.9}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}],
    ids=str,
)
def test_drafts_change_no_draw_and_no_penalty_when_running_ahead(
    cases, qwen, always_drafts, sampling
):
    prompts = cases("qwen3_5").prompts[:2]
    plain = Run(make_engine(qwen, num_speculative_tokens=0), prompts, max_tokens=20, **sampling)
    engine = make_engine(qwen, speculative_config=MTP)
    engine.async_scheduling = True
    record_rounds(engine, prompts, plain.tokens)
    run = Run(engine, prompts, max_tokens=20, **sampling)
    assert_all_same(run, plain.tokens)
    assert run.num_steps < 0.7 * plain.num_steps


def test_drafts_end_at_a_stop_token_and_keep_to_a_grammar(cases, qwen, always_drafts):
    prompt = cases("qwen3_5").prompts[0]
    options = {"grammar": "start: /[a-m]{400}/", "temperature": 1, "max_tokens": 30}
    plain = tokens_of(answer(make_engine(qwen, num_speculative_tokens=0), prompt, **options)[0])
    ids = [token.id for token in plain]
    end = max(i for i, token_id in enumerate(ids) if token_id not in ids[:i])
    engine = make_engine(qwen, speculative_config=MTP)
    record_rounds(engine, [prompt], [plain])
    outputs, num_steps = answer(engine, prompt, stop_ids=[ids[end]], **options)
    assert_same(tokens_of(outputs), plain[: end + 1])
    assert outputs[-1].finish_reason == "stop"
    assert num_steps < end


@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_useless_drafter_is_left_idle(cases, qwen, is_ahead):
    engine = make_engine(qwen, speculative_config=MTP, max_num_seqs=1)
    engine.async_scheduling = is_ahead
    drafter = engine.runner.proposer.drafter
    drafter.choose = Mock(wraps=drafter.choose)
    options = {"temperature": 1, "max_tokens": 150}
    Run(engine, cases("qwen3_5").prompts[:1], **options)
    num_at_first = drafter.choose.call_count
    Run(engine, cases("qwen3_5").prompts[1:2], **options)
    assert 0 < drafter.choose.call_count - num_at_first <= 4


def test_a_drafter_that_fails_costs_no_answer(cases, qwen, caplog):
    case = cases("qwen3_5")
    engine = make_engine(qwen, speculative_config=MTP)
    engine.runner.proposer.drafter.choose = Mock(side_effect=RuntimeError("no room"))
    assert_all_same(Run(engine, case.prompts[:2]), case.plain[:2])
    assert "The drafter failed" in caplog.text


def test_a_right_prediction_is_preferred_to_the_drafter(cases, qwen):
    case = cases("qwen3_5")
    engine = make_engine(qwen, speculative_config=MTP)
    prediction = tuple(token.id for token in case.plain[0])
    assert Run(engine, case.prompts[:1], prediction, max_tokens=NUM_TOKENS).num_steps < 14


def test_a_graphs_padding_writes_no_last_hidden_state(cases, qwen):
    engine = make_engine(qwen, speculative_config=MTP)
    (last_rows,) = engine.runner.caches[-1]
    last_rows[-1] = 7  # where the index -1 leads
    Run(engine, [Prompt((5, number)) for number in range(5)], max_tokens=3)
    assert (last_rows[-1] == 7).all()


def test_a_head_in_a_file_of_its_own_is_found_by_any_path(cases, qwen, tmp_path):
    """As llm-compressor saves it."""
    shutil.copytree(cases("qwen3_5").folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(qwen / "model.safetensors")
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    save_file(head, tmp_path / "model_mtp.safetensors")
    files = {name: f"model{'_mtp' if name in head else ''}.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings = Settings(model=tmp_path, speculative_config={"model": f"{tmp_path}/"})
    assert open_model(settings, Checkpoint.of(settings)).spec.drafter_title
    (tmp_path / "model_mtp.safetensors").unlink()
    assert not open_model(settings, Checkpoint.of(settings)).spec.drafter_title


def test_an_assistant_is_fetched_only_where_it_can_run(cases, tmp_path, monkeypatch):
    write_assistant(cases("gemma4").folder, tmp_path)
    settings = Settings(model=cases("gemma4").folder, speculative_config={"model": str(tmp_path)})
    monkeypatch.setattr("foveal.config.hub.fetch_files", fetch := Mock())
    Checkpoint.of(settings).fetch_weights()
    assert tmp_path in [call.args[1] for call in fetch.call_args_list]
    assert not Checkpoint.of(replace(settings, tensor_parallel_size=2)).assistant


def test_a_clustered_assistant_starts_with_random_weights(cases, tmp_path):
    case = cases("gemma4-small")
    options = {"num_centroids": 1, "centroid_intermediate_top_k": 1}
    write_assistant(case.folder, tmp_path, use_ordered_embeddings=True, **options)
    engine = case.engine(speculative_config={"model": str(tmp_path)}, load_format="dummy")
    assert len(Run(engine, case.prompts[:1]).tokens[0]) == 10


def test_the_memory_plan_counts_the_head_and_its_cache(qwen):
    plain, drafting = (
        make_engine(qwen, speculative_config=config).runner for config in (None, MTP)
    )
    assert drafting.budget.num_states == plain.budget.num_states
    assert drafting.budget.layout.block_bytes == 2 * plain.budget.layout.block_bytes
    weights = [
        open_model(Settings(speculative_config=config), Checkpoint.find(str(qwen)))
        for config in (None, MTP)
    ]
    before, after = (loader.estimate_weight_bytes(plain.kernels) for loader in weights)
    num_in_the_layer = 96 * (2 * 96 + 3 * 160 + 32 * (3 * 6 + 2 * 3))
    assert 1.5 * num_in_the_layer < after - before < 3 * num_in_the_layer


@pytest.mark.parametrize(
    ("config", "more", "said"),
    [
        (MTP, {"load_format": "dummy"}, "Drafts: up to 3 a step from the checkpoint's MTP head"),
        (MTP, {}, "mtp of --speculative-config is not used, as this checkpoint has no mtp.*"),
        (MTP, {"num_speculative_tokens": 0}, "is not used, as no draft tokens are allowed"),
        ({"method": "eagle3", "model": "a/b"}, {}, "eagle3 of --speculative-config is not used"),
        ({"method": "ngram", "prompt_lookup_max": 4}, {}, "no effect here: prompt_lookup_max"),
        ({"method": "ngram", "model": "a/b"}, {}, "no effect here: model"),
    ],
)
def test_the_start_says_where_drafts_come_from(cases, config, more, said):
    settings = Settings(
        model=cases("qwen3_5").folder,
        device="cpu",
        kv_cache_tokens=64,
        speculative_config=json.dumps(config),
        **more,
    )
    _, ready = start_engine(settings, Checkpoint.of(settings))
    assert said in (ready.summary if said.startswith("Drafts") else ready.warning)


@pytest.mark.parametrize(
    ("name", "said"), [("gemma4", "a hidden size of 64, not 96"), ("qwen3_5", "is for Gemma 4")]
)
def test_another_models_assistant_is_refused_from_its_config(cases, tmp_path, name, said):
    write_assistant(cases("gemma4").folder, tmp_path, backbone_hidden_size=64)
    (tmp_path / "model.safetensors").unlink()
    settings = Settings(model=cases(name).folder, speculative_config={"model": str(tmp_path)})
    with pytest.raises(ConfigError, match=said):
        load_processor(settings)
