"""Answers questions with probabilities, which it reads from a chat model's next tokens."""
