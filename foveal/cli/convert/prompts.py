"""The two prompts of convert, and how to tell which of them a model understands."""

from pathlib import PurePosixPath

from foveal.cli.client.base import Client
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


async def choose_figure_model(client: Client, name: str | None) -> ServedModel:
    """Returns the model that is named, or else the first that sees and writes no DocTags."""
    models = await client.list_models()
    if name:
        able = [model for model in models if model.name == name]
        fault = f"The server has no model {name} to describe figures"
    else:
        able = [model for model in models if _may_describe(model)]
        fault = "The server has no model that is known to describe figures"
    if not able:
        raise ConfigError(f"{fault}; serve one, and name it as --describe-figures MODEL.")
    return able[0]


def _may_describe(model: ServedModel) -> bool:
    sees = not model.capabilities or {"completion", "vision"} <= set(model.capabilities)
    return sees and not is_named_docling(model)


def _without_folders(name: str) -> str:
    """Returns a model's own name. In a hub's cache, that is two folders above its files."""
    path = PurePosixPath(name)
    return path.parents[1].name if path.parent.name == "snapshots" else path.name


def asks_for_doctags(prompt: str | None) -> bool:
    """Says whether the user's prompt names the format, which is how any model is vouched for."""
    return prompt is not None and "docling" in prompt.lower()
