"""Runs a batch on Ray actors that each hold the model."""
