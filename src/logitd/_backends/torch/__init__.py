"""The causal models of transformers, on any device that torch drives."""
