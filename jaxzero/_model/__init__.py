"""Runs a model on shards: traces it for `_passes` to rewrite, and evaluates the result.

`program` does both, and `lowering` says what each operation of the passes becomes. `gather` has
the explicit `tx.gather` and `tx.layer`, for a step that calls `jax.grad` itself.
"""
