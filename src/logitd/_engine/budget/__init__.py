"""The memory and the processor time that requests share outside the engine."""
