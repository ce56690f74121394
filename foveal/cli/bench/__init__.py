"""`foveal bench`: loads any OpenAI-compatible server and reports its latencies and failures."""
