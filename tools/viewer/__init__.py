"""`lowering view`: a model's architecture, its blocks and its passes, as pictures."""
