"""Helpers that serve every package."""
