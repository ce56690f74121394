"""LoRA adapters that requests choose, which run beside one copy of their base model."""
