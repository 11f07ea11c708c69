"""The parts that families are put together from. Each is a description until it is built."""
