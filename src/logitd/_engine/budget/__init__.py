"""What requests may take of the process between them: memory, and turns on the processor."""
