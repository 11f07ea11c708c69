"""`logitd check`: whether a backend gives the pinned bits here, and how fast it is."""
