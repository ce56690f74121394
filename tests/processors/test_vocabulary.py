import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers

from foveal.processors.processor import Processor
from foveal.processors.vocabulary import guidance_vocabulary
from tests.tool_models import WeightlessFamily


def test_forced_text_gets_its_usual_tokens_after_a_line_break(tmp_path):
    merges = [("Ċ", "Ċ"), ("f", "u"), ("<", "f")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    vocabulary = guidance_vocabulary(Processor(WeightlessFamily(tmp_path, "llama", tokenizer)))
    assert [tokens[i] for i in vocabulary.tokenize_bytes(b"\n<fu")] == ["Ċ", "<", "fu"]
