"""One module for each family of models. `all_families` finds them, so no list names them."""
