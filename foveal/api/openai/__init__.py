"""OpenAI's wire format: chat completions, text completions and responses."""
