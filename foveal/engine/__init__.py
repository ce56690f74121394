"""From Prompts to tokens: scheduling, caches, the decoder, and the process they run in."""
