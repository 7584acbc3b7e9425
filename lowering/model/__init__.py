"""What a model is, and the graph of its mathematics."""
