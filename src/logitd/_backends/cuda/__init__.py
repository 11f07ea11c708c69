"""The `cuda` backend: the graph of `cpu`, and its bits, on an NVIDIA GPU."""
