"""How a model embeds or scores, in place of generating."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

PoolingType = Literal["mean", "last"]


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """How a model makes one vector of an input, or one score of a query and a document."""

    pooling_type: PoolingType = "last"
    normalize: bool = True
    dimensions: int | None = None  # that vectors are cut to, unless a request names others
    max_seq_length: int | None = None  # a context that is shorter than the config's
    # A reranker's score is the first of these tokens' logits, less the second's if there are two.
    # Each is an id, or a spelling.
    score_tokens: tuple[int | str, ...] = ()

    prompts: Mapping[str, str] = field(default_factory=dict)  # by name, such as query
    default_prompt: str = ""
    prompts_need_text: bool = False  # an input that has only images gets no named prompt
    uses_template: bool = True  # the checkpoint's. Otherwise a bundled one stands in.
    template: str | None = None  # the source of one that the checkpoint has beside its default
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    add_generation_prompt: bool = True
    image_limits: Mapping[str, int] = field(default_factory=dict)  # as in mm_processor_kwargs

    @property
    def is_reranker(self) -> bool:
        return bool(self.score_tokens)
