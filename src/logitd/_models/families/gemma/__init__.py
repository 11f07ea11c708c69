"""The generations of Gemma."""
