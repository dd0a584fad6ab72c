"""What the scripts in `recipes/` are built from."""
