"""Tiny random checkpoints that embed or score, and what transformers makes of their inputs."""

import json
import shutil

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

from tests import tiny, zoo

QUERY, DOCUMENT = "search for: ", "the text: "
INSTRUCTION = "Represent the user's input."
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
CONTEXT = 300
_PACKAGE = "sentence_transformers.models"


def write_files(folder, modules, transformer=None, model=None):
    """`modules` has the config of each one after the Transformer, by the name of its class."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": f"{_PACKAGE}.Transformer"}]
    files = {"sentence_bert_config.json": transformer, "config_sentence_transformers.json": model}
    for index, (name, config) in enumerate(modules.items(), 1):
        path = f"{index}_{name}"
        listed.append(
            {"idx": index, "name": str(index), "path": path, "type": f"{_PACKAGE}.{name}"}
        )
        files[f"{path}/config.json"] = config
    for name, content in (files | {"modules.json": listed}).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    return folder


def with_messages(output="last_hidden_state", **template_options):
    method = {"method": "forward", "method_output_name": output}
    modalities = dict.fromkeys(["text", "image", "video"], method)
    return {
        "modality_config": modalities | {"message": method | {"format": "structured"}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": template_options},
    }


def embedding_gemma2(folder):
    """Its window reaches 12 tokens each way, and an image has up to 70."""
    named = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    named |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    tokenizer = tiny.make_tokenizer(
        ["<bos>", "<eos>", "<pad>", "<|video|>", *named.values()],
        like_sentencepiece=True,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )
    ends = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<bos>", "<eos>")]
    template = TemplateProcessing("<bos> $A <eos>", special_tokens=ends)
    tokenizer.backend_tokenizer.post_processor = template
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = hf.EmbeddingGemma2Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(**patches, max_soft_tokens=140),
        tokenizer,
        hf.EmbeddingGemma2VideoProcessor(**patches, max_soft_tokens=70, max_frames=3),
        chat_template=zoo.template("<|image|>", "", "", video="<|video|>")
        .replace("{{ m.role }}\n", "")
        .replace("{% endfor %}\n{% endfor %}assistant\n", "{% endfor %}{% endfor %}"),
    )
    text = tiny.text_config(
        len(tokenizer),
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["sliding_attention"] * 3 + ["full_attention"],
        per_layer_config={3: {"head_dim": 32, "num_key_value_heads": 1}},
        sliding_window=12,
        hidden_size_per_layer_input=32,
        embedding_dim=48,
        pad_token_id=tokenizer.pad_token_id,
    )
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 300}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 32}
    config = hf.EmbeddingGemma2Config(
        text_config=text,
        vision_config=tower | patches | {"model_type": "gemma4_vision"},
        audio_config=audio | {"model_type": "gemma4_audio"},
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        audio_token_id=tokenizer.audio_token_id,
    )
    tiny.save(hf.AutoModel.from_config(config), processor, folder, None)
    return write_files(
        folder,
        {"Pooling": {"embedding_dimension": 48, "pooling_mode": "mean"}, "Normalize": {}},
        transformer=with_messages() | {"max_seq_length": CONTEXT},
        model={"prompts": {"query": QUERY, "document": DOCUMENT, "Clustering": "group: "}},
    )


def qwen3_vl_embedding(folder):
    """As may be so for a real one, it has no head."""
    zoo.qwen_vl(folder, "qwen3_vl")
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return write_files(
        folder,
        {"Pooling": {"embedding_dimension": 96, "pooling_mode": "lasttoken"}, "Normalize": {}},
        transformer=with_messages(add_generation_prompt=True),
        model={"prompts": {"default": INSTRUCTION}, "default_prompt_name": "default"},
    )


def qwen3_embedding(folder):
    """A text model in the older files' form, whose tensors' names have no prefix."""
    zoo.text_only(folder / "chat", "qwen3")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "chat")
    end = (tokenizer.eos_token, tokenizer.eos_token_id)
    template = TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(folder)
    hf.AutoModel.from_pretrained(folder / "chat").save_pretrained(folder)
    shutil.rmtree(folder / "chat")
    switches = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    return write_files(
        folder,
        {"Pooling": switches | {"word_embedding_dimension": 96}, "Normalize": None},
        model={"prompts": {"query": QUERY, "document": ""}},
    )


YES, NO = "y", "n"  # the tiny vocabulary has no whole words for them
PAIR_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"
)


def qwen3_vl_reranker(folder):
    """Its template for pairs is beside the one for chats, as in the real one."""
    zoo.qwen_vl(folder, "qwen3_vl")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text(PAIR_TEMPLATE)
    yes, no = hf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids([YES, NO])
    transformer = with_messages("logits", chat_template="reranker", add_generation_prompt=True)
    write_files(
        folder,
        {"LogitScore": {"true_token_id": yes, "false_token_id": no}},
        transformer | {"transformer_task": "any-to-any", "module_output_name": "causal_logits"},
        model={"model_type": "CrossEncoder", "prompts": {}},
    )
    modules = (folder / "modules.json").read_text()
    path = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"
    (folder / "modules.json").write_text(modules.replace(f"{_PACKAGE}.LogitScore", path))
    return folder


class PoolingReference:
    """transformers' own processor and model in float32, given a prompt that is written out."""

    def __init__(self, folder, auto_class=hf.AutoModel):
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.model = auto_class.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def run(self, text, *images, **options):
        options |= {"images": [list(images)]} if images else {}
        return self.model(**self.processor(text=[text], return_tensors="pt", **options))

    def embed(self, text, *images, **options):
        states = self.run(text, *images, **options).last_hidden_state[0]
        is_mean = self.model.config.model_type == "embedding_gemma2"
        return unit((states.mean(0) if is_mean else states[-1]).numpy())

    def score(self, text, *images):
        logits = self.run(text, *images).logits[0, -1]
        yes, no = self.tokenizer.convert_tokens_to_ids([YES, NO])
        return float((logits[yes] - logits[no]).sigmoid())


def unit(vector):
    return vector / np.linalg.norm(vector)


def assert_close(vectors, expected, tolerance=2e-5):
    np.testing.assert_allclose(vectors, np.array(expected), atol=tolerance, rtol=0)
