"""The base of the preference trainers."""
