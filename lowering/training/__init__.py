"""Training: a graph of the loss and its gradients, Adam, and saving the result."""
