"""`--model logitd` for lm-evaluation-harness."""
