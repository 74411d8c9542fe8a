"""Reading a checkpoint, laid out for the optimizer that asks for it."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxzero._comm.collectives import gather
from jaxzero._core.context import DistContext
from jaxzero._core.group import Group, locate
from jaxzero._core.placement import onto_mesh, per_device
from jaxzero._core.shard import Share, is_share
from jaxzero._core.sharding import Split, is_key
from jaxzero._core.trees import Params, is_trainable, require_params
from jaxzero._model.gather import abstract_shares
from jaxzero._optimizer import loss_scale as _loss_scale
from jaxzero._optimizer import pmap as _pmap
from jaxzero._optimizer.analysis import lay_out
from jaxzero._optimizer.fusion import Folded, Stacks, stack_on_mesh
from jaxzero._optimizer.masters import cast
from jaxzero._optimizer.state import Layout, ZeroState
from jaxzero._zero import ZeroTransformation, engine_of
from jaxzero.checkpoint import _draft, _extra, _folder, _manifest, _storage
from jaxzero.checkpoint._manifest import CheckpointError, Entry, Manifest, leaves_by_path, name_of
from jaxzero.checkpoint._storage import Key


@dataclasses.dataclass(frozen=True)
class Restored:
    """A checkpoint, ready for the next step."""

    step: int
    params: Any
    state: Any
    extra: Any


def restore(
    directory: _folder.Directory,
    tx: ZeroTransformation,
    params: Any,
    *,
    step: int | None = None,
    extra: Any = None,
    pmap: bool = False,
) -> Restored:
    """Reads a checkpoint onto the devices of `tx`, each process reading its own shards.

    Args:
        directory: What `save` was given.
        tx: The same optax optimizer under any settings, on any number of devices.
        params: A template, which may be abstract, whole or shares. Its dtypes are those of the
            result. For a stage-3 model with stacked layers, pass shares.
        step: The default is the newest.
        extra: A template, needed only to get back pytree classes or shardings.
        pmap: Stack the result for `jax.pmap`, over the mesh of `tx` or else over all devices. The
            template may be stacked too, and then says how many devices there are.

    Raises:
        FileNotFoundError: There is no such checkpoint.
        CheckpointError: It is damaged, too new, or of another model or optimizer.
    """
    engine, folder = engine_of(tx), _folder.find(directory, step)
    require_params(params)
    manifest = _manifest.read(folder)
    _draft.known_steps.pop(folder.parent, None)  # Resuming takes over whatever is there.
    group = locate(engine.context) if not pmap else None
    if group is None:
        group, params = _for_pmap(engine.context, params, manifest)
    if group.mapped or not isinstance(group.mesh, Mesh):
        raise ValueError(
            "restore needs devices: call it outside jit, with a mesh from jax.make_mesh."
        )

    template = Params.of(params)
    flat = abstract_shares(group, template)
    masters = _matched(folder, manifest, "masters", params)
    dtypes = [jnp.dtype(manifest.arrays["masters"][name].dtype) for _, name in masters]
    layout, traced = lay_out(engine.optimizer, group, flat, master_dtypes=dtypes)
    inner = _matched(folder, manifest, "inner_state", traced.shapes)
    splits = zip(
        masters + inner, [*(slot.split for slot in layout.slots), *layout.inner], strict=True
    )
    wanted: dict[Key, Any] = {key: _padded(group, manifest, key, split) for key, split in splits}
    small = ("loss_scale", "skips", "extra")
    wanted |= {(section, name): None for section in small for name in manifest.arrays[section]}
    arrays = _storage.read(folder, manifest, wanted)
    arrays = {key: _typed(manifest.arrays[key[0]][key[1]], x) for key, x in arrays.items()}

    def section(wanted: str) -> dict[str, Any]:
        return {name: x for (part, name), x in arrays.items() if part == wanted}

    weights = [arrays[key] for key in masters]
    like, treedef = jax.tree.flatten(traced.shapes)
    counters = section("loss_scale") or (section("skips") if not group.context.loss_scale else {})
    scaler = _loss_scale.LossScaleState(**counters) if counters else None
    shares = [Share.of(x, slot.split) for x, slot in zip(weights, layout.slots, strict=True)]
    kept = {i: x.astype(jnp.float32) for i, x in enumerate(weights) if layout.slots[i].has_master}
    held = {i: cast(arrays[key], like[i].dtype) for i, key in enumerate(inner)}
    state = ZeroState.of(
        layout,
        _folded(group, layout.stacks, kept, [slot.split for slot in layout.slots]),
        _folded(group, layout.inner_stacks, held, layout.inner),
        treedef,
        onto_mesh(group, _loss_scale.start(group.context, scaler)),
    )
    params = flat.tree(map(_like, _parameters(group, layout, shares), template.leaves))
    if pmap:
        params, state = _pmap.stacked(group, (params, state))
    return Restored(
        manifest.step, params, state, _extra.decode(manifest.extra, section("extra"), extra)
    )


def _for_pmap(context: DistContext, params: Any, manifest: Manifest) -> tuple[Group, Any]:
    """The group, and the template without the axis that `pmap` may have added to it."""
    n = jax.device_count() if context.mesh is None else locate(context).n
    saved = manifest.arrays["masters"]
    added = {
        x.ndim - len(saved[name_of(path)].shape)
        for path, x in leaves_by_path(params)
        if name_of(path) in saved
    }
    if added == {1}:
        n = jax.tree.leaves(params)[0].shape[0] * jax.process_count()
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), params)
    return _pmap.as_pmap_group(context, n), params


def _matched(folder: Path, manifest: Manifest, section: str, template: Any) -> list[Key]:
    """The stored array for each leaf of `template`, which must be all that is stored."""
    saved, leaves = manifest.arrays[section], leaves_by_path(template)
    what = "model" if section == "masters" else "optimizer"

    def mismatch(path: list[str], cause: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {folder} is of another {what}: "
            f"{_storage.label(section, path)} {cause}. "
            f"Restore with the {what} that was saved; tx.unshard and tx.shard can then convert it."
        )

    for path, leaf in leaves:
        entry = saved.get(name_of(path))
        if entry is None:
            raise mismatch(path, "is not in it")
        raw = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf.dtype) else leaf
        if list(raw.shape) != entry.shape:
            raise mismatch(path, f"has shape {tuple(entry.shape)} there, and {raw.shape} here")
        dtype = jnp.dtype(entry.dtype)
        if dtype != raw.dtype and not all(
            jnp.issubdtype(d, jnp.floating) for d in (dtype, raw.dtype)
        ):
            raise mismatch(path, f"is {dtype} there, and {raw.dtype} here")
    names = [name_of(path) for path, _ in leaves]
    if unused := saved.keys() - set(names):
        raise mismatch(saved[min(unused)].path, "is in it, but has no place here")
    return [(section, name) for name in names]


def _padded(group: Group, manifest: Manifest, key: Key, split: Split) -> jax.ShapeDtypeStruct:
    entry = manifest.arrays[key[0]][key[1]]
    if jax.dtypes.canonicalize_dtype(entry.dtype) != entry.dtype:
        raise CheckpointError(
            f"{_storage.label(key[0], entry.path)} is {entry.dtype}. "
            "Turn on jax_enable_x64 to read it."
        )
    shape = Split(tuple(entry.shape), split.axis, split.n).padded_shape
    return jax.ShapeDtypeStruct(shape, jnp.dtype(entry.dtype), sharding=group.sharding(split.axis))


def _folded(group: Group, stacks: Stacks, arrays: Folded, splits: Sequence[Split]) -> Folded:
    shares = {i: Share.of(x, splits[i]) for i, x in arrays.items()}
    folded = stacks.fold(shares, functools.partial(stack_on_mesh, group))
    return {i: share.data for i, share in folded.items()}


def _typed(entry: Entry, x: Any) -> Any:
    is_random_key = entry.stands_for not in (None, entry.dtype) and not is_trainable(x.dtype)
    return jax.random.wrap_key_data(x, impl=entry.stands_for) if is_random_key else x


@functools.partial(jax.jit, static_argnums=(0, 1))
def _parameters(group: Group, layout: Layout, masters: list[Share]) -> list[Any]:
    def on_device(group: Group, masters: list[Share]) -> list[Any]:
        cast = [x.data.astype(slot.dtype) for x, slot in zip(masters, layout.slots, strict=True)]
        splits = [slot.split for slot in layout.slots]
        return (
            list(map(Share.of, cast, splits))
            if group.context.stage == 3
            else gather(group, cast, splits)
        )

    return per_device(group, on_device, masters)


def _like(x: Any, template: Any) -> Any:
    """Gives a whole parameter the sharding that its template has on the same mesh."""
    sharding = getattr(template, "sharding", None)
    if is_share(x) or getattr(sharding, "mesh", None) != x.sharding.mesh:
        return x
    return jax.device_put(x, sharding)
