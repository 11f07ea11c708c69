"""Labelling rows: what to ask about each, its probabilities, their calibration and grades."""
