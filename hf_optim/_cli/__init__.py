"""The `hf-optim` command. NAME.py or NAME/ serves the command NAME, and `common/` and `staged/` serve several."""
