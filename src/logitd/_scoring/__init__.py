"""Scores and classifies texts, through any service."""
