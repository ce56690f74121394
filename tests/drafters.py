"""Tiny drafters for the zoo's checkpoints, and plain statements of what they should draft."""

import copy
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from tests import tiny


class PlainMtpHead(nn.Module):
    """Qwen3.5's head as vLLM runs it: entry i pairs hidden state i with token i + 1."""

    def __init__(self, text_config):
        super().__init__()
        config = copy.deepcopy(text_config)
        config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
        size = config.hidden_size
        self.body = hf.AutoModel.from_config(config, dtype=torch.float32)
        self.pre_fc_norm_embedding = type(self.body.norm)(size)
        self.pre_fc_norm_hidden = type(self.body.norm)(size)
        self.fc = nn.Linear(2 * size, size, bias=False)

    def forward(self, next_embeds, hidden_states, positions=None):
        pair = [self.pre_fc_norm_embedding(next_embeds), self.pre_fc_norm_hidden(hidden_states)]
        embeds = self.fc(torch.cat(pair, -1))
        return self.body(inputs_embeds=embeds, position_ids=positions, use_cache=False)[0]

    def add_to(self, folder):
        """Writes the head into a checkpoint, with a tensor for each expert as Qwen has them."""
        tensors = load_file(folder / "model.safetensors")
        for name, values in self.state_dict().items():
            name = f"mtp.{name.removeprefix('body.')}"
            stack, _, matrix = name.rpartition(".")
            if stack.endswith(".experts"):
                kinds = ["gate", "up"] if matrix == "gate_up_proj" else ["down"]
                for index, expert in enumerate(values):
                    for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                        tensors[f"{stack}.{index}.{kind}_proj.weight"] = part.bfloat16()
            elif "embed_tokens" not in name:
                tensors[name] = values.bfloat16()
        save_file(tensors, folder / "model.safetensors")


def with_mtp_head(source, folder):
    """Copies a Qwen3.5 checkpoint to `folder` with a random head, and returns the head."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    head = PlainMtpHead(hf.AutoConfig.from_pretrained(folder).text_config)
    tiny.randomize(head)
    for weight in head.parameters():
        weight.data = weight.data.bfloat16().float()
    head.add_to(folder)
    return head.eval()


def write_assistant(target_folder, folder, **options):
    """Writes a random assistant for a Gemma 4 checkpoint, and returns it."""
    target = hf.AutoConfig.from_pretrained(target_folder)
    text = target.text_config.to_dict()
    layers = target.text_config.per_layer_config
    del text["per_layer_config"]
    text |= {
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
        "global_head_dim": layers[1].head_dim,
        "num_global_key_value_heads": layers[1].num_key_value_heads,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "use_bidirectional_attention": None,
        "final_logit_softcapping": None,
    }
    options = {"backbone_hidden_size": target.text_config.hidden_size} | options
    config = hf.AutoConfig.for_model(f"{target.model_type}_assistant", text_config=text, **options)
    model = hf.AutoModelForCausalLM.from_config(config)
    tiny.randomize(model, tied_head=model.lm_head)
    if model.masked_embedding:
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(text["vocab_size"], generator=generator)
        model.masked_embedding.token_ordering.copy_(order)
    model.bfloat16().save_pretrained(folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
