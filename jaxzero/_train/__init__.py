"""`train_step`: a whole training step from a loss function."""
