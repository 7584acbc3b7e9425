"""The runtimes that we export for, and the passes that lead to each."""
