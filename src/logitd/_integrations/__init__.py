"""Doors for other programs: lm-evaluation-harness and Ray."""
