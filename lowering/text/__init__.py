"""Text in and out: the tokenizer, the chat template, and the files that they come from."""
