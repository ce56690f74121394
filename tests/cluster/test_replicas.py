"""Two replicas on a real Ray: first one of two nodes, and then one that foveal starts."""

import json
import re
import socket
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address

import cohere
import httpx
import openai
import psutil
import pytest
import yaml

from foveal import ConfigError
from foveal.cluster import build_app
from tests.api.anthropic.test_messages import LOOK, client_for
from tests.helpers import ROOT, ask, image, picture, say, wait_until
from tests.servers import Server, are_gone, error_of, paused, run_foveal, text_of

pytestmark = pytest.mark.slow
HELLO, KEY = ask("Hello."), "sesame"


def descendants(process, word=""):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def engines(process):
    return descendants(process, "foveal.engine.worker")


def assert_on_loopback(process):
    sockets = []
    for child in descendants(process):
        with suppress(psutil.Error):
            sockets += child.net_connections("tcp")
    hosts = {(s.raddr or s.laddr).ip.removeprefix("::ffff:") for s in sockets}
    assert hosts
    assert all(ip_address(host).is_loopback for host in hosts), hosts
    assert not descendants(process, "dashboard.py")


@pytest.fixture(scope="class")
def nodes():
    command, pipe = [sys.executable, "-m", "tests.cluster.nodes"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT) as process:
        process.address = process.stdout.readline().strip()
        yield process


@pytest.fixture(scope="class")
def front(nodes, tiny_model):
    flags = ["--data-parallel-size", 2, "--ray-address", nodes.address, "--api-key", KEY]
    flags += ["--served-model-name", "tiny"]
    with Server(tiny_model, *flags, api_key=KEY) as server:
        yield server


def is_whole(front):
    return front.metric("engine_up") == 2


class TestTwoNodes:
    def test_each_node_has_a_replica_and_all_stays_on_loopback(self, nodes, front):
        raylets = [{p.pid for p in e.parents() if p.name() == "raylet"} for e in engines(nodes)]
        assert len(set.union(*raylets)) == 2
        assert is_whole(front)
        assert_on_loopback(nodes)

    def test_answers_equal_one_process(self, front, server):
        for seed in range(6):
            chat = ask(image(picture(seed)), "What?")
            assert text_of(front.chat(chat, stream=True)) == front.say(chat) == server.say(chat)
        asked = {"model": "tiny", "input": "Hi.", "max_output_tokens": 8}
        ours, theirs = (one.client.responses.create(**asked) for one in (front, server))
        assert ours.output_text == theirs.output_text
        assert ours.usage.output_tokens == theirs.usage.output_tokens == 8

    @pytest.mark.parametrize(
        ("path", "body"),
        [
            ("/tokenize", {"messages": ask(image(picture()), "What?")}),
            ("/v1/completions", {"prompt": ["Hi.", "So?"], "n": 2, "seed": 1, "logprobs": 2}),
            ("/v1/chat/completions", {"messages": HELLO, "structured_outputs": {"regex": "a{9}"}}),
        ],
    )
    def test_every_route_gives_the_body_of_one_process(self, front, server, path, body):
        theirs = server.http.post(path, json=body).json()
        # The last digits of a logprob depend on what else was in its step.
        ours = front.http.post(path, json=body).json(
            parse_float=lambda n: pytest.approx(float(n), abs=1e-4)
        )
        for name in ("choices", "tokens", "images", "max_model_len"):
            assert ours.get(name) == theirs.get(name)
        assert ours.keys() & {"choices", "tokens"}

    def test_anthropics_client_and_stored_responses_work(self, front, server):
        def answers(one):
            asked = {"model": "tiny", "input": "Hi.", "max_output_tokens": 8}
            first = one.client.responses.create(**asked)
            yield one.client.responses.create(**asked, previous_response_id=first.id).output_text
            with client_for(one, KEY) as client:
                yield client.messages.count_tokens(model="tiny", messages=LOOK).input_tokens
                with client.messages.stream(model="tiny", messages=LOOK, max_tokens=8) as stream:
                    yield stream.get_final_text()

        assert list(answers(front)) == list(answers(server))

    def test_a_stream_has_every_piece_and_its_usage(self, front, server):
        fields = {"max_tokens": 300, "logprobs": True, "stream_options": {"include_usage": True}}
        _, *chunks, last = front.chat(HELLO, stream=True, **fields)
        assert text_of(chunks) == server.say(HELLO, max_tokens=300)
        assert len(chunks) == last.usage.completion_tokens == 300

    def test_errors_and_the_key_are_as_on_one_process(self, front, server):
        for chat, fields in [(ask(image("data:image/png;base64,AAAA")), {}), (HELLO, {"n": 0})]:
            assert front.refusal(chat, stream=True, **fields) == server.refusal(chat, **fields)
        assert error_of(front.http.post("/tokenize", content="{"), 400)["code"] == "invalid_json"
        assert error_of(front.http.get("/metrics", headers={"Authorization": ""}), 401)

    def test_follow_ups_find_their_picture(self, front):
        chats = [ask(image(picture(seed)), "Describe this image.") for seed in range(100, 120)]
        firsts = [front.chat(chat, stream=True) for chat in chats]
        before = front.metric("prefix_cache_hits_total")
        turns = [
            [*c, say("assistant", text_of(f)), *ask("Why?")]
            for c, f in zip(chats, firsts, strict=True)
        ]
        details = [front.chat(turn).usage.prompt_tokens_details for turn in turns]
        assert all(detail.cached_tokens >= detail.image_tokens for detail in details)
        hits = front.metric("prefix_cache_hits_total") - before
        assert hits >= sum(detail.cached_tokens for detail in details)

    def test_replicas_batch_and_a_client_that_leaves_frees_its_place(self, nodes, front):
        one, other = engines(nodes)
        with paused(one), paused(other):
            streams = [front.chat(HELLO, stream=True) for _ in range(100)]
            wait_until(lambda: front.metric("num_requests_waiting"))  # for a place in an engine
            for stream in streams:
                stream.close()
            wait_until(lambda: not front.metric("num_requests_waiting"))
        wait_until(lambda: front.log.count("outcome=client_left") == 100)
        wait_until(front.is_idle)

    def test_a_lost_engine_is_restarted_by_its_replica_while_the_other_serves(self, nodes, front):
        chats = [ask(image(picture(seed)), "What?") for seed in range(8)]
        expected, replicas = list(map(front.say, chats)), {e.ppid() for e in engines(nodes)}
        (lost := engines(nodes)[0]).kill()
        assert are_gone([lost])
        # Until its replica has noticed, a request can still be given to it, and fails with it.
        wait_until(lambda: front.metric("engine_restarts_total"))
        assert list(map(front.say, chats)) == expected
        wait_until(lambda: is_whole(front))
        assert {engine.ppid() for engine in engines(nodes)} == replicas
        assert front.metric("engine_restarts_total") == 1

    def test_a_frozen_replica_is_routed_around(self, nodes, front):
        chats = [ask(image(picture(seed)), "What?") for seed in range(8)]
        expected = list(map(front.say, chats))
        with paused(engines(nodes)[0].parent()):
            wait_until(lambda: front.metric("engine_up") == 1)
            assert front.is_healthy()
            assert list(map(front.say, chats)) == expected
        wait_until(lambda: is_whole(front))

    def test_a_killed_replica_fails_its_streams_alone_and_is_replaced(self, nodes, front):
        expected, (lost, other), outcomes = front.say(HELLO), engines(nodes), []
        queries = front.metric("prefix_cache_queries_total")
        with paused(lost), paused(other):
            streams = [front.chat(HELLO, stream=True) for _ in range(20)]
            lost.parent().kill()
        for stream in streams:
            try:
                outcomes.append(text_of(stream))
            except openai.APIError as error:
                outcomes.append(error.code)
        assert set(outcomes) == {expected, "engine_lost"}
        assert are_gone([lost])
        assert front.is_healthy()
        assert front.say(HELLO) == expected
        wait_until(lambda: is_whole(front))
        assert front.metric("prefix_cache_queries_total") > queries

    def test_with_all_lost_a_response_fails_and_no_request_waits(self, nodes, front):
        one, other = engines(nodes)
        with paused(one), paused(other):
            stream = front.client.responses.create(model="tiny", input="Hi.", stream=True)
            events = [next(stream), next(stream)]
            for replica in [one.parent(), other.parent()]:
                replica.kill()
        assert front.post(HELLO).status_code in (500, 503)
        events.append(next(stream))
        assert (events[2].type, events[2].sequence_number) == ("response.failed", 2)
        assert events[2].response.id == events[0].response.id
        with pytest.raises(openai.APIError, match="replica was lost"):
            next(stream)
        wait_until(lambda: is_whole(front))

    def test_stopping_lets_streams_finish_and_takes_the_replicas_down(self, nodes, front):
        expected, (one, other) = front.say(HELLO), engines(nodes)
        with paused(one), paused(other):
            stream = front.chat(HELLO, stream=True)
            front.process.terminate()
            wait_until(lambda: not front.is_healthy())
        assert text_of(stream) == expected
        assert front.process.wait(60) == 0
        assert are_gone([one, other, *descendants(nodes, "ServeController")])

    def test_the_sample_config_serves_behind_rays_proxy(self, nodes, server, tiny_model):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            host, port = spare.getsockname()
        config = yaml.safe_load((ROOT / "samples/serve.yaml").read_text())
        config["http_options"] = {"host": host, "port": port}
        (app,) = config["applications"]
        app["args"] |= {"model": str(tiny_model), "device": "cpu"}
        app["runtime_env"] = {"env_vars": {"VLLM_API_KEY": KEY}}
        app["deployments"][0]["ray_actor_options"] = {"num_cpus": 1}
        app["deployments"].append({"name": "front", "num_replicas": 2})
        print(json.dumps(config), file=nodes.stdin, flush=True)

        def is_ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"http://{host}:{port}/health", trust_env=False).is_success

        wait_until(is_ready, 300)
        chat = ask(image(picture(1)), "What?")
        with Server.client_for(f"http://{host}:{port}", KEY) as client:
            stream = server.chat(chat, stream=True, client=client, model=str(tiny_model))
            assert text_of(stream) == server.say(chat)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()

            def count_prompts(client, model):
                """Ray picks a front at random for each turn."""
                asked = {"model": model, "input": "Hi.", "max_output_tokens": 1}
                turns = [client.responses.create(**asked)]
                for _ in range(12):
                    turns.append(
                        client.responses.create(**asked, previous_response_id=turns[-1].id)
                    )
                return [turn.usage.input_tokens for turn in turns]

            def has_two_fronts():
                """Each front's metrics say when it created them."""
                url = f"http://{host}:{port}/metrics"
                page = httpx.get(url, headers={"x-api-key": KEY}, trust_env=False).text
                starts.update(re.findall(r"(?m)^foveal:prompt_tokens_created.*", page))
                return len(starts) == 2

            starts = set()
            wait_until(has_two_fronts, 120)
            assert count_prompts(client, str(tiny_model)) == count_prompts(server.client, "tiny")


def test_a_local_ray_stays_on_loopback_and_ends_with_the_server(tiny_model, server):
    with Server(tiny_model, "--data-parallel-size", 2) as front:
        assert front.say(HELLO) == server.say(HELLO)
        assert len(engines(front.process)) == 2
        assert_on_loopback(front.process)
        started = descendants(front.process)
        front.process.terminate()
        assert front.process.wait(60) == 0
        assert are_gone(started)


def test_replicas_embed_and_score_as_one_server_does(embedder_folder, embedder):
    inputs = ["a cat", {"content": [image(picture())]}]

    def results(server):
        vectors = server.client.embeddings.create(model=server.model, input=inputs)
        with httpx.Client(trust_env=False) as direct:
            client = cohere.ClientV2(api_key="none", base_url=server.url, httpx_client=direct)
            ranked = client.rerank(model=server.model, query="a", documents=["b", "a cat"])
            (cut,) = client.embed(
                model=server.model, texts=["z" * 999], input_type="image", truncate="END"
            ).embeddings.float_
        numbers = [*vectors.data[0].embedding, *vectors.data[1].embedding, *cut]
        return [*numbers, ranked.results[0].relevance_score, vectors.usage.prompt_tokens]

    with Server(embedder_folder, "--data-parallel-size", 2) as front:
        assert results(front) == pytest.approx(results(embedder), abs=1e-5)
        too_long = front.http.post("/v1/embeddings", json={"input": ["a", "z" * 999]})
        assert error_of(too_long, 400)["param"] == "input[1]"
        assert front.refusal(HELLO)["code"] == "unsupported_task"


def test_a_model_that_cannot_load_stops_the_start_with_its_reason(tmp_path):
    done = run_foveal("serve", tmp_path, "--port", 0, "--data-parallel-size", 2, text=True)
    alone = run_foveal("serve", tmp_path, "--port", 0, text=True)
    assert done.returncode == alone.returncode != 0
    assert done.stderr.splitlines()[-1] == alone.stderr.splitlines()[-1]


def test_a_cluster_that_is_not_there_stops_the_start(tiny_model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = run_foveal("serve", tiny_model, "--port", 0, "--ray-address", address, text=True)
    assert done.returncode == 1
    assert "check --ray-address" in done.stderr.splitlines()[-1]


def test_without_ray_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install 'foveal\[ray\]'"):
        build_app({})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing Ray
@pytest.mark.parametrize("args", [{"port": 1}, {"max_modle_len": 1}, {"device": "cuda:1"}])
def test_the_builder_refuses_what_it_would_not_honour(args):
    with pytest.raises(ConfigError, match=next(iter(args))):
        build_app(args)
