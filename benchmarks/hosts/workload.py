"""The sizes and the numbers that JAX and PyTorch share: a Llama of 6.3M parameters."""

import numpy as np

SIZES = {"layers": 4, "width": 384, "hidden": 768, "kv_width": 128, "vocabulary": 1536}
TOKENS, WARM_STEPS = 32, 2  # A device has one sequence in a microbatch.


def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A parameter's first value, exact in bf16. A layer's is drawn for all the layers at once."""
    noise = np.random.default_rng(list(name.encode())).integers(-31, 32, shape) / 512
    return np.float32(np.ones(shape) if "norm" in name else noise)


def rows(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(SIZES["vocabulary"], size=(count, TOKENS + 1))


def moved(head: np.ndarray) -> list[float]:
    """A sample of how far the head has come, by which all the steps are held to one another."""
    return (np.float32(head) - initial("head", head.shape)).ravel()[::101].tolist()
