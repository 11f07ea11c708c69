"""What a model is, apart from what runs it: its files, its family and its graph."""
