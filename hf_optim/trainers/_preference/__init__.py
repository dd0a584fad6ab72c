"""What the preference trainers share."""
