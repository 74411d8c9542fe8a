"""Times training steps on hosts of 2 CPU devices, at several speeds of the link between them."""

import argparse
import json
import subprocess
import sys
from typing import Any

import launch
import numpy as np

from benchmarks.hosts import network
from benchmarks.tables import markdown

Results = dict[str, dict[str, Any]]
PLOTTED = ["jit, flat", "FSDP2, flat", "jit, hybrid", "FSDP2, hybrid", "jaxzero, flat"]
PLOTTED += ["jaxzero, flat, bfloat16", "jaxzero, replicas, int8", "jaxzero, replicas, int4"]
SPEEDS = [f"{x:,}" if x else "no limit" for x in network.MEGABITS]


def measured(count: int, python: str, module: str, each: int) -> Results:
    with network.hosts(count) as hosts:
        command = [python, "-m", f"benchmarks.hosts.{module}"]
        workers = network.start(hosts, command, each, stdout=subprocess.PIPE, text=True)
        printed = workers[0].communicate()[0]
        if launch.wait(workers):
            sys.exit(f"{module} has failed.")
    return json.loads(printed.splitlines()[-1])


def require_same_training(results: Results) -> None:
    """Adam's first steps follow a gradient's sign, which rounding flips where it is small.

    So jaxzero's rows are compared by Adam's mean of the gradients, and only the peers' by weights.
    """
    exact = {1: results["jaxzero, flat"], 4: results["jaxzero, flat, 4 microbatches"]}
    for name, x in results.items():
        key, least = ("moment", 0.95) if "moment" in x else ("moved", 0.6)
        if key in x and np.corrcoef(x[key], exact[x["microbatches"]][key])[0, 1] < least:
            sys.exit(f"{name} has trained something else.")


def table(results: Results) -> str:
    rows = [["", "Bytes a parameter", "planned", *(f"ms at {x}" for x in SPEEDS)]]
    for name, x in results.items():
        sent = (f"{n / x['size']:.2f}" if n else "" for n in (x["bytes"], x.get("planned")))
        rows.append([name, *sent, *(f"{1e3 * seconds:,.0f}" for seconds in x["seconds"])])
    return markdown(rows)


def plot(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in (name for name in PLOTTED if name in results):
        style = "o-" if name.startswith("jaxzero") else "s:"
        axes.semilogy(SPEEDS[::-1], results[name]["seconds"][::-1], style, label=name)
    axes.set(xlabel="Mbit/s that a host can send", ylabel="Seconds a step")
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--torch-python", metavar="PYTHON", help="one with DeepSpeed and PyTorch")
    parser.add_argument("--plot", metavar="PNG", help="of the first number of hosts")
    args = parser.parse_args()
    for count in args.hosts:
        results = measured(count, sys.executable, "under_jax", 1)
        if args.torch_python:
            results |= measured(count, args.torch_python, "under_torch", 2)
        print(f"### {count} hosts, Mbit/s\n\n{table(results)}\n", flush=True)
        require_same_training(results)
        if args.plot and count == args.hosts[0]:
            plot(results, args.plot)


if __name__ == "__main__":
    main()
