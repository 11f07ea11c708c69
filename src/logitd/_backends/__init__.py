"""What runs a model: the interface and its implementations."""
