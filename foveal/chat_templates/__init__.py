"""From messages to prompt text, with one placeholder for each image."""
