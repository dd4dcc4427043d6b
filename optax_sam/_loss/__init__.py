"""The user's loss and its arguments: finds the batch, and proves that it can be cut."""
