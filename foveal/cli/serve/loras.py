"""Gathers a server's adapters from its flags and from --config, and checks the flags for them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from foveal.cli.serve.named_models import ConfigEntries
from foveal.config.lora_modules import LORA_MODULES
from foveal.config.named_model import NamedModel, without_tag
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError


def add_listed_loras(
    options: ServerSettings, listed: Sequence[ConfigEntries], models: Sequence[NamedModel]
) -> ServerSettings:
    """Adds the adapters that --config lists under a model, with that model as their base."""
    modules = list(options.lora_modules)
    for entries, model in zip(listed, models, strict=False):
        for module in LORA_MODULES.read(entries.get("lora_modules", ()), "lora-modules"):
            if module.base_model_name not in (None, *model.names, model.settings.model):
                raise ConfigError(
                    f"The adapter {module.name} is listed under {model.names[0]}, and has another "
                    "base_model_name; leave that out."
                )
            modules.append(module._replace(base_model_name=model.names[0]))
    return replace(options, lora_modules=tuple(modules))


def check_loras(options: ServerSettings, models: Sequence[NamedModel]) -> None:
    if not any(model.settings.enable_lora for model in models):
        _refuse_idle_flags(options, models[0].settings)
        return
    if options.ray_address:
        raise ConfigError(
            "Replicas on other machines cannot read this one's adapters; leave --ray-address out, "
            "or give the adapter as MODEL."
        )
    model_names = {without_tag(name) for model in models for name in model.names}
    counts = Counter(model_names)
    counts.update(without_tag(module.name) for module in options.lora_modules)
    name, count = counts.most_common(1)[0]
    if count > 1:
        raise ConfigError(f"The name {name} in --lora-modules is taken; give each its own.")


def _refuse_idle_flags(options: ServerSettings, settings: Settings) -> None:
    is_given = {
        "--lora-modules": bool(options.lora_modules),
        "--allowed-lora-path": bool(options.allowed_lora_path),
        "--max-loras": settings.max_loras != Settings.max_loras,
        "--max-lora-rank": settings.max_lora_rank != Settings.max_lora_rank,
    }
    idle = [name for name in is_given if is_given[name]]
    if idle:
        raise ConfigError(f"{idle[0]} needs --enable-lora; add it.")
