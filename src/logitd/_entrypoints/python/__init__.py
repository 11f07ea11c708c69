"""The Python front end: `logitd.load`."""
