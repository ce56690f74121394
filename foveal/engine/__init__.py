"""Turns Prompts into tokens: the scheduler, the model runner, and the process that they run in."""
