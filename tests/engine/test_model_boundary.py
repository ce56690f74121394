"""The engine serves a model that shares nothing with the native one but the interfaces."""

import torch

from foveal.config.cache import AttentionSpec
from foveal.engine.runner import model_runner
from foveal.models.interfaces import ModelSpec
from foveal.protocol.prompt import Prompt
from tests.engines import Run, make_engine

SIZE = 32
SPEC = ModelSpec(
    vocab_size=SIZE,
    max_positions=256,
    cache_specs=[AttentionSpec(num_kv_heads=1, head_dim=SIZE)],
    num_layers=1,
    activations_per_token=3 * SIZE,
    stored_dtype=torch.float32,
)


class CommonestToken:
    """Attends evenly to one-hot tokens, and so predicts the commonest one so far."""

    spec = SPEC
    cache_specs = SPEC.cache_specs
    encoder_config = None

    def estimate_weight_bytes(self, kernels):
        return 0

    def check_kernels(self, kernels):
        pass

    def load(self, kernels, encoder_kernels, all_reduce, pause):
        self.kernels = kernels
        return self, None

    def prepare_inputs(self, batch):
        qkv = torch.zeros(len(batch.token_ids), 3, SIZE)
        qkv[:, 2] = torch.eye(SIZE)[batch.token_ids]
        return {"qkv": qkv, "angles": torch.zeros(len(qkv), 1)}

    def forward(self, inputs, metadata, caches):
        angles, (cache,) = inputs["angles"], caches
        slots = metadata.slot_mapping
        queries = self.kernels.rotate_and_cache(inputs["qkv"], angles, angles, cache, slots)
        output = self.kernels.paged_attention(queries, cache, metadata, 1.0)
        return metadata.queries.take_last(output)

    def compute_logits(self, hidden_states):
        return hidden_states


def test_a_foreign_model_gets_batching_chunks_the_prefix_cache_and_graphs(tiny_model, monkeypatch):
    monkeypatch.setattr(model_runner, "open_model", lambda *_: CommonestToken())
    engine = make_engine(tiny_model, max_num_batched_tokens=24, max_num_seqs=4)
    prefix = (7,) * 17 + (9,) * 15
    run = Run(engine, [Prompt((*prefix, 1)), Prompt(prefix + (9,) * 3)], max_tokens=3)
    assert [[token.id for token in tokens] for tokens in run.tokens] == [[7] * 3, [9] * 3]
    assert run.stats.prefix_hits == len(prefix)
    assert engine.runner.graphs
