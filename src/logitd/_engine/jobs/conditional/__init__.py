"""Jobs that aim at the distribution of outputs given that they satisfy the constraints."""
