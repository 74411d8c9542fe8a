"""Traces a stage-3 loss on stand-ins, and refuses the uses of a shard that give wrong numbers."""

from collections.abc import Callable
from typing import Any

from jaxzero import _partitioner
from jaxzero._core.dtypes import is_trainable
from jaxzero._core.group import Group
from jaxzero._core.sharding import others
from jaxzero._core.trees import FlatParams
from jaxzero._model.gather import Probe


def check_loss(group: Group, loss_of: Callable[..., Any], params: FlatParams, *own: Any) -> None:
    """Checks `loss_of(params, *own)`, where `own` is what differs between devices."""

    def probed(datas: list[Any], own: Any) -> Any:
        pairs = zip(datas, params.leaves, strict=True)
        probes = (Probe(data, x.splits, x.lengths, x.dtype, x.hint) for data, x in pairs)
        return loss_of(params.tree(probes), *own)

    block = _partitioner.record(probed, [x.data for x in params.leaves], own)
    names = dict(zip(block.arguments, params.names, strict=False))
    _require_gathered(block, names)
    # A device may choose among its own experts as it likes, since no one else gathers them.
    pairs = zip(block.arguments, params.leaves, strict=False)
    gathered = [
        value for value, x in pairs if others(group.context.data_axes, x.sharding.model.axes)
    ]
    _require_same_everywhere(group, block, names, gathered)


def _require_gathered(block: _partitioner.Block, names: dict[_partitioner.Value, str]) -> None:
    """Refuses a loss that reaches into a shard, as a penalty over `jax.tree.leaves` does."""
    floats = [x for x in names if is_trainable(x.dtype)]
    shards = _partitioner.origins(block, floats, _partitioner.is_move)
    read = list(block.results)
    for op in _partitioner.every_op(block):
        read += [x for body in op.blocks for x in body.results]
        if not op.blocks and not _partitioner.is_move(op):
            read += op.inputs
    used = {shards[x] for x in read if x in shards}
    for value, name in names.items():
        if value in used:
            raise TypeError(
                f"loss_fn uses {name} without gathering it, so it would see one device's shard "
                "in place of the parameter. Pass it through tx.gather first."
            )


def _require_same_everywhere(
    group: Group,
    block: _partitioner.Block,
    names: dict[_partitioner.Value, str],
    gathered: list[_partitioner.Value],
) -> None:
    """Refuses a choice among shards that devices make apart, as a gather would mix them."""
    own = [x for x in block.arguments if x not in names]
    axes = [axis for axis in group.context.data_axes if group.mesh.shape[axis] > 1]
    differing = _partitioner.varying(block, axes, own)
    shards = _partitioner.origins(block, gathered, _partitioner.is_move)
    for op in _partitioner.every_op(block):
        if op.name == "cond":
            choosers, chosen = op.inputs[:1], op.captures
        elif op.name in ("dynamic_slice", "gather"):
            choosers, chosen = op.inputs[1:], op.inputs[:1]
        else:
            continue
        shard = next((shards[x] for x in chosen if x in shards), None)
        if shard is not None and any(x in differing for x in choosers):
            raise ValueError(
                f"loss_fn indexes or branches to the shard {names[shard]} by a value that comes "
                "from the batch or the key, so devices would gather parts of different weights. "
                "Gather first and choose afterwards, or pass the choice as a keyword input."
            )
