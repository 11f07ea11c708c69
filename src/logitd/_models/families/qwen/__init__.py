"""The generations of Qwen."""
