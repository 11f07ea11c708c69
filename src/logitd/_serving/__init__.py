"""Turns requests into jobs for the engine in this process, and their outputs into replies."""
