"""Shows results to people: on a terminal, in a notebook, and as a page."""
