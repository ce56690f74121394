"""Reads the parts of OpenAI's request format that the API, the CLI and `Model` all accept."""
