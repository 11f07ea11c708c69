"""The texts that a schema allows for a string or a number."""
