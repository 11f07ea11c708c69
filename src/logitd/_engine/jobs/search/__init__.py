"""Lets a program choose the branches: beam search, or a request's own sampler."""
