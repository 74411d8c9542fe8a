"""The training run that the command line describes, and its plan at each stage."""

import dataclasses
from typing import Any

import jax
import optax
from jax.sharding import AbstractDevice, AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxzero._optimizer.footprint import footprint
from jaxzero._passes.search import Goal
from jaxzero._plan.cli import decoder
from jaxzero._plan.cli.config import is_stack
from jaxzero._plan.cli.models import ModelShapes
from jaxzero._plan.cli.optimizers import optimizer_named
from jaxzero._plan.plan import plan_of, traced_optimizer
from jaxzero._plan.report import Plan
from jaxzero._plan.sample import sample
from jaxzero._plan.stand_in import build_for_shapes, stand_in
from jaxzero._sharding.types import DType
from jaxzero._zero import zero
from jaxzero.checkpoint._safetensors._headers import Shapes

NODES, DATA, MODEL = "nodes", "data", "model"
_MOST_KINDS = 500


@dataclasses.dataclass(frozen=True)
class Training:
    """A model, an optimizer and the devices, as the command's flags give them.

    Attributes:
        adapters: The shapes of the LoRA adapters. If there are any, the model itself is frozen.
        specs: How each weight is split over the `model_axis` devices. ZeRO shards over the rest.
        tokens: The tokens on a device in one microbatch. Without it, activations are not counted.
        nodes, gbps: The number of nodes, if it was given, and the speed of the link of each.
        has_replicas: Whether each node holds all the state.
    """

    model: ModelShapes
    adapters: Shapes
    specs: dict[str, P] | None
    devices: int
    model_axis: int
    optimizer: str
    grad_dtype: DType
    reduce_dtype: DType
    microbatches: int
    offload: bool
    tokens: int | None
    nodes: int | None
    gbps: float
    has_replicas: bool = False
    internode_dtype: str | None = None

    @property
    def params(self) -> Shapes:
        return self.model.shapes | self.adapters

    @property
    def mesh_shape(self) -> dict[str, int]:
        replicas = {NODES: self.nodes} if self.nodes and self.has_replicas else {}
        data = self.devices // self.model_axis // replicas.get(NODES, 1)
        return replicas | {DATA: data} | ({MODEL: self.model_axis} if self.specs else {})

    def plans(self) -> list[Plan]:
        return [Planner(self, stage).plan() for stage in (1, 2, 3)]

    def sample(self) -> dict[str, int]:
        """The parameters that are traced, and how many each stands for."""
        kinds = {
            name: (x.shape, x.dtype, is_stack(name), name in self.adapters)
            for name, x in sorted(self.params.items())
        }
        if len(set(kinds.values())) > _MOST_KINDS:
            raise ValueError(
                f"The model's tensors have more than {_MOST_KINDS:,} different shapes, which is "
                "the most that are planned. Give its parameter count instead, as 7.5B."
            )
        return dict.fromkeys(kinds, 1) if self.tokens else sample(kinds)


class Planner:
    """Makes plans for a training run at one stage. It traces the optimizer only once."""

    def __init__(self, run: Training, stage: int) -> None:
        self._run, self._copies, shapes = run, run.sample(), run.params
        params = {name: shapes[name] for name in self._copies}
        optimizer = optimizer_named(run.optimizer, params)
        if run.adapters:
            labels = {name: name in run.adapters for name in params}
            optimizer = optax.partition({True: optimizer, False: optax.set_to_zero()}, labels)
        tx = zero(
            optimizer,
            DATA,
            mesh=mesh_of_gpus(run.mesh_shape),
            stage=stage,
            group_bucket_size="auto",
            reduce_dtype=run.reduce_dtype,
            param_specs=run.specs and {name: run.specs.get(name, P()) for name in params},
            offload=run.offload,
            replica_axis=NODES if run.has_replicas else None,
            devices_per_node=run.nodes and run.devices // run.nodes,
            internode_gbps=run.gbps,
            internode_dtype=run.internode_dtype,
        )
        try:
            self._optimizer = traced_optimizer(tx, params)
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"optax's {run.optimizer} fails on these tensors: {error}. "
                "Choose another --optimizer."
            ) from error

    def plan(self) -> Plan:
        """The plan with no memory budget."""
        run, (group, update, _), counts = self._run, self._optimizer, list(self._copies.values())
        if run.tokens:
            return self._of_decoder(run.tokens, None)
        report = stand_in(group, update, counts, run.grad_dtype, run.microbatches)
        return plan_of(*self._optimizer, [report], counts, run.grad_dtype)

    def fastest(self, tokens: int, memory: int) -> Plan:
        """The fastest plan that fits in `memory`, or the smallest if none does."""
        return self._of_decoder(tokens, Goal(memory))

    def least(self, tokens: int, memory: int) -> Plan:
        """A plan that saves no activations. It shows whether anything fits, without a search."""
        return self._of_decoder(tokens, Goal(memory, keeps_nothing=True))

    def _of_decoder(self, tokens: int, goal: Goal | None) -> Plan:
        run, (group, update, state), names = self._run, self._optimizer, list(self._copies)
        shape: Any = run.model.decoder

        def loss(weights: list[jax.Array], rows: jax.Array) -> jax.Array:
            return decoder.loss(shape, dict(zip(names, weights, strict=True)), rows)

        rows = jax.ShapeDtypeStruct((group.workers, tokens + 1), "int32")
        model = range(len(names)), loss, rows, run.grad_dtype, run.microbatches
        resident = sum(footprint(group, update.layout, state))
        report = build_for_shapes(group, update, *model, goal, resident)
        return plan_of(group, update, state, [report], grad_dtype=run.grad_dtype)


def mesh_of_gpus(sizes: dict[str, int]) -> AbstractMesh:
    """An abstract mesh of GPUs.

    A mesh that named no kind of device would get the small buckets of the CPU that runs this.
    """
    known: dict[str, Any] = {"device_kind": "gpu", "num_cores": None, "platform": "gpu"}
    # JAX 0.10.0 has no `platform`.
    gpu = AbstractDevice(**{x.name: known[x.name] for x in dataclasses.fields(AbstractDevice)})
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), abstract_device=gpu)
