"""The job of `logitd replay`."""
