"""The front ends: the command line, HTTP, Python and lm-evaluation-harness."""
