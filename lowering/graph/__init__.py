"""The helpers with which the builder and the passes make and edit typed graphs."""
