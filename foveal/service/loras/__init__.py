"""The LoRA adapters that a server offers beside its models, each under a name of its own."""
