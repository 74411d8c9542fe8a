"""`jaxzero plan --nodes`."""

import json

import jax
import numpy as np
import optax
import pytest

import jaxzero
from tests.support.cli import cli, write_config

pytestmark = pytest.mark.any_jax


def planned(capsys, *arguments):
    status, out, _ = cli(capsys, *arguments, "--json")
    assert status == 0
    document = json.loads(out)
    keys = ((x["replicas"], x["stage"], x["internode_dtype"]) for x in document["layouts"])
    return dict(zip(keys, document["layouts"], strict=True)), document["recommended"]


def test_a_slow_link_takes_the_time_of_its_bytes(capsys):
    layouts, recommended = planned(capsys, "8B", "--nodes", 4, "--gbps", 100)
    # 3/4 of a weight and of a float32 gradient leave a node. Replicas send the gradient twice.
    needed = {(False, 2, None): 4.5, (False, 3, None): 6, (True, 3, None): 6}
    for key, nbytes in (needed | {(True, 3, "int8"): 1.5, (True, 3, "int4"): 0.75}).items():
        assert layouts[key]["internode_bytes"] == pytest.approx(8e9 * nbytes, rel=0.04)
        assert 1 < layouts[key]["seconds"] / (8e9 * nbytes * 8 / 100e9) < 1.5
    assert [key for key, x in layouts.items() if x["is_best"]] == [(False, 2, None)]
    assert recommended["stage"] == 2


def test_a_budget_crosses_once_and_the_python_is_of_the_best_layout(capsys, tmp_path):
    config = write_config(tmp_path, num_hidden_layers=16, vocab_size=1024)
    flags = "--nodes 2 --devices 8 --gbps 10 --microbatches 8 --tokens 128 --reduce-dtype bf16"
    layouts, recommended = planned(capsys, config, *flags.split())
    (best,) = (x for x in layouts.values() if x["is_best"])
    exact = [x for x in layouts.values() if not x["internode_dtype"]]
    assert best["seconds"] <= 1.02 * min(x["seconds"] for x in exact)
    assert layouts[False, 3, None]["internode_bytes"] < 1.1 * best["internode_bytes"]
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "optax": optax, "jaxzero": jaxzero}
    exec("\n".join(recommended["python"]), names := names | {"loss_fn": len})
    context = names["tx"].context
    assert (context.stage, bool(context.replica_axis)) == (best["stage"], best["replicas"])
    assert context.internode_gbps == 10


def test_where_no_layout_fits_none_is_recommended(capsys):
    status, out, _ = cli(capsys, "405B", "--nodes", 2)
    assert (status, out.count("too large")) == (0, 6)
    assert "best" not in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Pass --devices"),
        ("--devices 8 --gbps 100", "Pass --nodes too"),
        ("--nodes 0", "--nodes 0 is not valid"),
        ("--nodes 2 --gbps nan", "Pass a number above 0"),
        ("--nodes 3 --devices 8", "not a multiple of --nodes 3"),
        ("--nodes 2 --model-axis 16", "divides those of one node"),
    ],
)
def test_bad_flags_are_refused(capsys, flags, message):
    status, _, error = cli(capsys, "8B", *flags.split())
    assert status == 1
    assert message in error
