"""Ways in for other programs: lm-evaluation-harness and Ray."""
