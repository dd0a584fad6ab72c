"""What the recipe `exact_head` needs beside its trainer."""
