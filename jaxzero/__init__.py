"""ZeRO for any optax optimizer: the same numbers, with one N-th of the state on each device."""

from jaxzero import checkpoint
from jaxzero._context import DistContext, DynamicLossScale
from jaxzero._loss_scale import LossScaleState
from jaxzero._plan import Plan, plan
from jaxzero._train_step import Metrics, train_step
from jaxzero._unshard import Unsharded
from jaxzero._zero import ZeroTransformation, zero

__version__ = "0.1.0"

__all__ = [
    "DistContext",
    "DynamicLossScale",
    "LossScaleState",
    "Metrics",
    "Plan",
    "Unsharded",
    "ZeroTransformation",
    "checkpoint",
    "plan",
    "train_step",
    "zero",
]
