"""The methods' applications to users' files."""
