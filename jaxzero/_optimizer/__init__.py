"""The wrapped optimizer: each leaf's spec, the state, master weights, `init` and `update`."""
