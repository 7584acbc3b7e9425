"""Op records, and the sources of their kernels."""
