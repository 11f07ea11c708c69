"""The token tree, the scheduler and the loop."""
