"""The job `classify`."""
