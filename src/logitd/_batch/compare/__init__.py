"""Measures how far models depart from a reference, by KL over the whole vocabulary."""
