"""Requests that read hidden states or a few logits: ranks, embeddings, classes and layers."""
