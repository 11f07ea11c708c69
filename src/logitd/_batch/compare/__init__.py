"""The job of `compare`: how far models depart from a reference, by KL divergence."""
