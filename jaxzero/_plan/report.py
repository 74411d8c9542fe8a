"""The `Plan` that `jaxzero.plan` and `step.plan` return, and the tables that it prints as."""

import collections
import dataclasses
import html
from collections.abc import Sequence
from typing import Any

from jaxzero._passes.memory.peak import Held, Peak
from jaxzero._passes.memory.tile import Tiling
from jaxzero._sharding.units import size


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes on one device. The `gradients` are those that are held between microbatches."""

    parameters: int
    gradients: int
    masters: int
    optimizer_state: int

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.masters + self.optimizer_state


@dataclasses.dataclass(frozen=True)
class Recomputed:
    """The FLOPs of a line of the model that the backward pass runs again."""

    source: str
    flops: float


@dataclasses.dataclass(frozen=True)
class Host:
    """One device's bytes that are `held` in host memory, and `fetched` and `stored` in a step."""

    held: int = 0
    fetched: int = 0
    stored: int = 0


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Parameters that are sent in one collective. The `elements` include the `padding`."""

    leaves: tuple[str, ...]
    dtype: str
    elements: int
    padding: int


@dataclasses.dataclass(frozen=True)
class Traffic:
    """`count` collectives of one `kind`, and the bytes that one device sends for them on a ring."""

    kind: str
    purpose: str
    count: int
    wire_bytes: int


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An `operation` that cannot run on shards, and gathers `size` elements of `leaf`."""

    operation: str
    leaf: str
    size: int


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The memory and traffic of training with a sharded optimizer. It prints as tables.

    Attributes:
        n: The number of shards.
        stage: The ZeRO stage.
        parameter_count: The number of elements in the parameters.
        memory: What one device holds from step to step.
        replicated: The same for plain optax, with float32 masters and the model's own sharding.
        buckets: The buckets of the parameters that are updated.
        largest_temporary: The largest temporary on top of `memory`. It is a collective's buffer,
            the optimizer's work on matrices, or the fetched chunks of an offloaded state.
        collectives: The collectives that a step asks for, before the compiler merges any. Where the
            step was compiled, those that the compiler has added follow.
        fallbacks: The optimizer's operations that cannot run on shards.
        advice: Settings and lines of the model that waste memory, and what to do about them.
        matrix_flops: Each device's FLOPs for the optimizer's matrix products and decompositions.
        host: With offload, what the host holds for one device. It is not part of `memory`.
        internode_bytes: What leaves one node in a step, from all of its devices. It leaves out the
            compiler's own collectives.
        seconds: A rough estimate of a step's time, by which to compare layouts. It leaves out the
            optimizer's kernels and the compiler's collectives, and without a model all kernels.
        peak: The most that one device holds during `train_step`. Its `total` is what must fit.
        live: What is live at the peak, largest first, if that is in the forward or backward pass.
            This field and those below need a model, so only `step.plan` fills them.
        by_parameter: The collectives again, each with a parameter's name as its `purpose`.
        flops: The FLOPs of the model's matmuls in a step, on all devices, without `recomputed`.
        forward_passes: It is 2 if the loss mixes the rows of the batch, as a contrastive loss does.
            Each microbatch then runs the forward pass twice.
        recomputed: The matmuls that run again, in the second forward pass or the backward pass.
        tiled: The arrays that a budget has cut into tiles.
        offloaded: The activations that a budget keeps on the host.
        held_whole: The weights that stay gathered through a loop or a branch.
        statistics: The operations that mix rows, such as batch norm, and see only one microbatch.
        program: The forward and backward pass after jaxzero's passes, as text.
    """

    n: int
    stage: int
    parameter_count: int
    memory: Memory
    replicated: Memory
    buckets: tuple[Bucket, ...]
    largest_temporary: int
    collectives: tuple[Traffic, ...]
    fallbacks: tuple[Fallback, ...]
    advice: tuple[str, ...]
    matrix_flops: tuple[float, ...] = ()
    host: Host = Host()
    internode_bytes: int = 0
    seconds: float = 0
    peak: Peak = dataclasses.field(default_factory=Peak)
    live: tuple[Held, ...] = ()
    by_parameter: tuple[Traffic, ...] = ()
    flops: float = 0
    forward_passes: int = 1
    recomputed: tuple[Recomputed, ...] = ()
    tiled: tuple[Tiling, ...] = ()
    offloaded: tuple[Held, ...] = ()
    held_whole: tuple[str, ...] = ()
    statistics: tuple[str, ...] = ()
    program: str = ""

    @property
    def bytes_per_device(self) -> int:
        return self.memory.total

    @property
    def replicated_bytes_per_device(self) -> int:
        return self.replicated.total

    @property
    def wire_bytes(self) -> int:
        """Bytes that one device sends in a step."""
        return sum(traffic.wire_bytes for traffic in self.collectives)

    @property
    def padding(self) -> float:
        """The fraction of the buckets' elements that is padding."""
        return sum(b.padding for b in self.buckets) / max(1, sum(b.elements for b in self.buckets))

    def __repr__(self) -> str:
        memory = memory_rows({f"Stage {self.stage}": self.memory, "Replicated": self.replicated})
        buckets = [
            [
                f"{b.leaves[0]} and {len(b.leaves) - 1} more" if b.leaves[1:] else b.leaves[0],
                b.dtype,
                f"{b.elements:,}",
                f"{b.padding:,}",
            ]
            for b in self.buckets
        ]
        traffic = [
            [f"{t.kind} of {t.purpose}", f"{t.count:,}", size(t.wire_bytes)]
            for t in self.collectives
        ]
        fallbacks = [[f"{f.operation} on {f.leaf}", f"{f.size:,}"] for f in self.fallbacks]
        live = [[f"{x.kind}: {x.source}", size(x.nbytes)] for x in self.live]
        named = [
            [f"{t.kind} of {t.purpose}", f"{t.count:,}", size(t.wire_bytes)]
            for t in self.by_parameter
        ]
        tiles = [[x.source, f"{x.length:,}", f"{x.size:,}"] for x in self.tiled]
        again = [[x.source, f"{x.flops:.3g}"] for x in self.recomputed]
        parts = [
            f"{self.parameter_count:,} parameters on N={self.n} devices",
            table(memory),
            table(peak_rows([self])),
            _shortened(["Live at the peak", "bytes"], live, most=16),
            "Activations are not counted. " * (not self.program)
            + f"The largest temporary buffer is {size(self.largest_temporary)}.",
            _shortened(["Host memory, for each device", "bytes"], host_rows([self])),
            _shortened(
                [f"Buckets ({self.padding:.2%} padding)", "dtype", "elements", "padding"], buckets
            ),
            _shortened(["Collectives in a step", "count", "sent"], traffic, most=16),
            f"{size(self.internode_bytes)} leave each node in a step." * bool(self.internode_bytes),
            _shortened(["By parameter", "count", "sent"], named, most=16),
            f"The model's matmuls take {self.flops:.3g} FLOPs a step." * bool(self.program),
            "Rows meet in the loss, so the microbatches take a second forward pass."
            * (self.forward_passes > 1),
            _shortened(["Recomputed", "FLOPs"], again),
            _shortened(["Tiled", "length", "tile"], tiles),
            _shortened(
                ["Offloaded", "bytes"], [[x.source, size(x.nbytes)] for x in self.offloaded]
            ),
            _shortened(["Held whole through a loop or a branch"], [[x] for x in self.held_whole]),
            _shortened(["Sees only a microbatch's rows"], [[x] for x in self.statistics]),
            _matrix_table(self.matrix_flops),
            _shortened(["Falls back on a gather", "elements"], fallbacks),
            *(f"Advice: {line}" for line in self.advice),
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def memory_rows(columns: dict[str, Memory]) -> list[list[str]]:
    fields = [field.name for field in dataclasses.fields(Memory)] + ["total"]
    rows = [
        [name.replace("_", " "), *(size(getattr(m, name)) for m in columns.values())]
        for name in fields
    ]
    return [["Per device", *columns], *rows]


def peak_rows(plans: Sequence[Plan]) -> list[list[str]]:
    fields = [field.name for field in dataclasses.fields(Peak)[1:]]
    fields = [x for x in fields if x != "activations" or plans[0].program]
    fields = [x for x in fields if x != "unexplained" or plans[0].peak.unexplained]
    return [
        ["At a step's peak", *(f"Stage {plan.stage}" for plan in plans)],
        ["phase", *(plan.peak.phase for plan in plans)],
        *([x.replace("_", " "), *(size(getattr(plan.peak, x)) for plan in plans)] for x in fields),
        ["peak", *(size(plan.peak.total) for plan in plans)],
    ]


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Formats `rows`, of which the first is the header. Only the first column is left-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
    return "\n".join([lines[0], "-" * (sum(widths) + 2 * len(widths) - 2), *lines[1:]])


def host_rows(plans: Sequence[Plan]) -> list[list[str]]:
    labels = {"held": "on the host", "fetched": "fetched in a step", "stored": "stored in a step"}
    return [
        [label, *(size(getattr(plan.host, field)) for plan in plans)]
        for field, label in labels.items()
        if any(plan.host.held for plan in plans)
    ]


def _matrix_table(flops: Sequence[float]) -> str:
    """Formats each device's FLOPs, with one row for all the devices that have the same number."""
    counts = sorted(collections.Counter(flops).items(), reverse=True) if any(flops) else []
    rows = [[f"{count:,}", f"{x:.3g}", f"{x / sum(flops):.1%}"] for x, count in counts]
    return _shortened(["Devices that work on matrices", "FLOPs each", "share"], rows)


def _shortened(header: list[str], rows: list[list[str]], most: int = 8) -> str:
    if len(rows) > most:
        rest = [f"... {len(rows) - most + 1:,} more", *[""] * (len(header) - 1)]
        rows = [*rows[: most - 1], rest]
    return table([header, *rows]) if rows else ""
