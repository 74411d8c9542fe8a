"""Settings, the group of devices, an array's sharding, placement, dtypes and JAX versions."""
