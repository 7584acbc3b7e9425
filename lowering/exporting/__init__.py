"""The steps from a source to an export's folder."""
