"""One process of a real training run: `worker.py FOLDER STEPS SIZE [FAULT]`.

It resumes from FOLDER if it can, saves every step, and leaves its last weights in FOLDER.npz.
"""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import launch
import numpy as np
import optax

import jaxzero

ROWS = 12
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, momentum=0.5))


def initial(size):
    """Both leaves are padded on 2, 3 or 4 devices."""
    return {
        "long": np.linspace(-1, 1, size, dtype=np.float32),
        "matrix": np.ones((5, 7), np.float32),
    }


def batch(step):
    return np.random.default_rng(step).normal(size=(ROWS, 1)).astype(np.float32)


def loss(params, x):
    return sum(jnp.mean(jnp.sin(x + p.reshape(-1)), 0).sum() for p in params.values())


def main(folder, steps, size, fault=None):
    launch.join()
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    tx, params = jaxzero.zero(OPTIMIZER, "data", mesh=mesh), initial(int(size))
    step, start = jaxzero.train_step(loss, tx), jaxzero.checkpoint.latest_step(folder)
    if start is None:
        state = tx.init(params)
    else:
        restored = jaxzero.checkpoint.restore(folder, tx, params)
        params, state = restored.params, restored.state
        assert restored.extra["next"] == start

    for done in range((start or 0) + 1, int(steps) + 1):
        mine = np.split(batch(done), jax.process_count())[jax.process_index()]
        params, state, _ = jax.block_until_ready(step(params, state, mine))
        print("saving", done, flush=True)
        saving = jaxzero.checkpoint.save(
            folder, done, tx, params, state, extra={"next": np.array(done)}, keep=1, background=True
        )
        if fault and done == 2:
            saving.wait()
            if jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    saving.wait()

    if jax.process_count() > 1:
        try:
            jaxzero.checkpoint.save(folder, 99, tx, params, state, extra=jax.process_index())
        except ValueError as error:
            print(error)
    if jax.process_index() == 0:
        np.savez(f"{folder}.npz", **jax.device_get(params))


if __name__ == "__main__":
    main(*sys.argv[1:])
