"""The parts of the `order_examples` recipe: its options, rows, loss and report."""
