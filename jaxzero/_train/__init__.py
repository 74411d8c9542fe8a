"""`train_step` and `eval_step`: whole steps from a loss function."""
