"""Each kernel as a torch operator: its outputs, what its backward pass keeps, and that pass."""
