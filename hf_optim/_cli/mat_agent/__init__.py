"""What the recipe `mat_agent` needs beside its trainer."""
