"""The quantizer: which layout each matrix gets, and the codes that fill it."""
