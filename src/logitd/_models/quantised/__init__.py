"""Quantised weights in safetensors, where codes, scales and zero points are tensors apart."""
