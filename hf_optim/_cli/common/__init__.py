"""What several commands share: their flags, their data, and the steps around a trainer."""
