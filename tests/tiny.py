"""Tiny random checkpoints, made on the spot with no download."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

CORPUS = [
    "User: Assistant: System: Describe this image. What does it mean? Tell me about the sea.",
    "The quick brown fox jumps over the lazy dog, and the picture shows a cat on the table. <a> ><",
]


def make_tokenizer(special, like_sentencepiece=False, **named):
    backend = Tokenizer(models.BPE(byte_fallback=like_sentencepiece))
    if like_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=330, show_progress=False, **options)
    )
    # The trainer can only put the bytes in the vocabulary as special tokens.
    backend = Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    backend.add_special_tokens(special)
    if like_sentencepiece:
        bos = (named["bos_token"], backend.token_to_id(named["bos_token"]))
        backend.post_processor = TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def text_config(vocab_size, **more):
    """Three KV heads, as SmolVLM has: kernels must not count on powers of two."""
    return {
        "vocab_size": vocab_size,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "pad_token_id": None,
    } | more


def randomize(model, tied_head=None):
    """Weights large enough that a wrong position, mask or tile moves the logits."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            # A tied table that drowned the layers would only ever predict its input again.
            if "embed_tokens" in name and not (tied_head and weight is tied_head.weight):
                weight.copy_(noise)
            elif weight.ndim > 1:
                weight.copy_(noise * 1.5 / weight[0].numel() ** 0.5)
            elif "A_log" in name:  # from a memory of a few tokens to one of hundreds
                weight.copy_(noise - 3)
            else:
                weight.add_(0.2 * noise)
        for name, buffer in model.named_buffers():  # Gemma 4's, which checkpoints store
            if name.endswith(("layer_scalar", "std_scale", "std_bias", "put_max")):
                buffer.copy_(0.6 + torch.rand(buffer.shape, generator=generator))


def save(model, processor, folder, eos_token_id, dtype=torch.bfloat16):
    randomize(model, model.get_output_embeddings())
    model.generation_config = transformers.GenerationConfig(eos_token_id=eos_token_id)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else ' ' + p.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def idefics3(folder, model_type="idefics3", dtype=torch.bfloat16):
    """Tiles of 32 pixels and 4 tokens, in a grid of up to three by three."""
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    markers = ["<image>", "<fake_token_around_image>", "<global-img>", *grid]
    tokenizer = make_tokenizer(
        ["<|im_start|>", "<end_of_utterance>", "<pad>", "<bbox>", *markers],
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<pad>",
    )
    prefix = "Idefics3" if model_type == "idefics3" else "SmolVLM"
    images = getattr(transformers, f"{prefix}ImageProcessor")(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    videos = [transformers.SmolVLMVideoProcessor()] if model_type == "smolvlm" else []
    processor = getattr(transformers, f"{prefix}Processor")(
        images, tokenizer, *videos, image_seq_len=4, chat_template=SMOLVLM_TEMPLATE
    )
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config(len(tokenizer), model_type="llama"),
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    return save(model, processor, folder, tokenizer.eos_token_id, dtype)
