"""Finds a model's files, in a folder or on the hub, and checks that they belong together."""
