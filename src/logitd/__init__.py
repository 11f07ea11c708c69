"""Score, sample and steer language models."""
