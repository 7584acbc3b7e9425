"""The format of an export's folder, and how folders are written and checked."""
