"""`/v1/loglikelihood`."""
