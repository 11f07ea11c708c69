"""What can be asked of a model, whether it runs in this process or on another server."""
