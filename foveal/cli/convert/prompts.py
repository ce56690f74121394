"""The two prompts of convert, and how to tell which of them a model understands."""

from pathlib import PurePosixPath

from foveal.cli.client.http import ServedModel
from foveal.config.settings import Settings
from foveal.errors import ConfigError

DOCTAGS = "Convert this page to docling."
MARKDOWN = (
    "Convert this page to Markdown, in reading order, with its headings, lists and tables, and its "
    "formulas in LaTeX. Write nothing else."
)


def has_doctags_tokens(settings: Settings) -> bool:
    """Says whether a checkpoint's tokenizer has DocTags, as a fine-tune's has under any name."""
    from foveal.config.checkpoint import Checkpoint

    try:
        tokenizer = Checkpoint.of(settings).read_json("tokenizer.json")
    except ConfigError:  # loading reports it, and a finished job needs no model
        return False
    return any(token.get("content") == "<doctag>" for token in tokenizer.get("added_tokens", ()))


def is_named_docling(model: ServedModel) -> bool:
    """Says whether a model, or the checkpoint behind its name, is called one of Docling's.

    A server tells no more of what it runs.
    """
    names = (_without_folders(name) for name in (model.name, str(model.checkpoint)))
    return any("docling" in name.lower() for name in names)


def _without_folders(name: str) -> str:
    """Returns a model's own name. In a hub's cache, that is two folders above its files."""
    path = PurePosixPath(name)
    return path.parents[1].name if path.parent.name == "snapshots" else path.name


def asks_for_doctags(prompt: str | None) -> bool:
    """Says whether the user's prompt names the format, which is how any model is vouched for."""
    return prompt is not None and "docling" in prompt.lower()
