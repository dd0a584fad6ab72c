"""The `hf-optim` command, and what the recipes share."""
