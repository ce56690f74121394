"""Puts the checkpoint's prompt, or the caller's instruction, before an input."""

from dataclasses import replace

from foveal.config.pooling import PoolingConfig
from foveal.protocol.chat import Chat, Ending, Message
from foveal.utils import validation

_QUERY = ("query", "search_query", "retrieval-query")
_DOCUMENT = ("document", "passage", "corpus", "search_document", "retrieval-document")
# The input types of other servers, each with the names that checkpoints give its prompt.
_PROMPT_NAMES = {
    "query": _QUERY,
    "search_query": _QUERY,
    "retrieval.query": _QUERY,
    "document": _DOCUMENT,
    "passage": _DOCUMENT,
    "search_document": _DOCUMENT,
    "retrieval.passage": _DOCUMENT,
    "classification": ("classification",),
    "clustering": ("clustering",),
    "separation": ("clustering",),
    "text-matching": ("sts", "sentencesimilarity"),
    "code.query": ("coderetrieval", *_QUERY),
    "code.passage": _DOCUMENT,
    "image": (),
}


def find_prompt(pooling: PoolingConfig, input_type: str | None, param: str) -> str | None:
    """Returns the checkpoint's prompt for a type of input, or None if it has no special one."""
    if input_type is None:
        return None
    prompts = {name.lower(): prompt for name, prompt in pooling.prompts.items()}
    name = input_type.lower()
    if name in prompts:
        return prompts[name]
    if name not in _PROMPT_NAMES:
        options = dict.fromkeys(["query", "document", *pooling.prompts, *_PROMPT_NAMES])
        raise validation.not_among(input_type, list(options), param)
    return next((prompts[known] for known in _PROMPT_NAMES[name] if known in prompts), None)


def with_prompt(
    chat: Chat,
    pooling: PoolingConfig,
    prompt: str | None = None,
    instruction: str | None = None,
    keeps_ending: bool = False,
) -> Chat:
    """Returns an input as the template is to see it, with a system message for its prompt.

    That is the `instruction`, or else the named `prompt`, or else the checkpoint's default. A chat
    that has a system message needs no default.
    """
    if pooling.prompts_need_text and chat.images and not _has_text(chat):
        prompt = None
    if prompt is None and chat.messages[0].role != "system":
        prompt = pooling.default_prompt
    if instruction is not None:
        prompt = instruction
    system = (Message("system", (prompt,), "instruction"),) if prompt else ()
    ending: Ending = "new turn" if pooling.add_generation_prompt else "closed turn"
    return replace(
        chat,
        messages=system + chat.messages,
        template_kwargs={**pooling.template_kwargs, **chat.template_kwargs},
        ending=chat.ending if keeps_ending else ending,
    )


def as_pair(query: Chat, document: Chat) -> Chat:
    """Returns the chat that a reranker's template expects. Its errors name the document."""
    query_messages = tuple(replace(message, role="query") for message in query.messages)
    document_messages = tuple(replace(message, role="document") for message in document.messages)
    return replace(document, messages=query_messages + document_messages)


def _has_text(chat: Chat) -> bool:
    return any(isinstance(part, str) for message in chat.messages for part in message.parts)
