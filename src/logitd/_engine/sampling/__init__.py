"""Pure functions from logprobs to a distribution, and the draws."""
