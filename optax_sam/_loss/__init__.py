"""The user's loss and its arguments: the one rule for what a batch, its weights and keys are."""
