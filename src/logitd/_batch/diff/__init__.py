"""The job of `logitd diff`."""
