"""`--model URL`: another OpenAI-compatible server as the engine."""
