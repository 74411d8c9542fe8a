"""All that jaxzero knows of Flax's conventions and of the stacked trees of `jax.pmap`."""
