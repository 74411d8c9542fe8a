"""FSDP2 and DeepSpeed's stage 3, as one of a host's two processes. The first one prints JSON.

Both sum gradients in bf16, and keep float32 masters.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

from benchmarks.hosts import network, workload

LAYERS, WIDTH, HIDDEN, KV_WIDTH, VOCABULARY = workload.SIZES.values()
ADAMW = {"lr": 1e-3, "weight_decay": 1e-4, "fused": True}
Prepared = tuple[Callable[[], None], Callable[[], torch.Tensor]]  # A step, and the head.


def normalized(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, (WIDTH,), scale, 1e-5)


class Layer(torch.nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        shapes = {"norm1": (WIDTH,), "norm2": (WIDTH,), "down": (HIDDEN, WIDTH)}
        widths = {
            "q": WIDTH,
            "k": KV_WIDTH,
            "v": KV_WIDTH,
            "o": WIDTH,
            "gate": HIDDEN,
            "up": HIDDEN,
        }
        for name, shape in (shapes | {name: (WIDTH, n) for name, n in widths.items()}).items():
            value = torch.tensor(workload.initial(name, (LAYERS, *shape))[index])
            self.register_parameter(name, torch.nn.Parameter(value))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = normalized(x, self.norm1)
        heads = ((y @ w).unflatten(-1, (-1, 128)).transpose(1, 2) for w in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ self.o
        y = normalized(x, self.norm2)
        return x + (functional.silu(y @ self.gate) * (y @ self.up)) @ self.down


class Llama(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = {"embed": (VOCABULARY, WIDTH), "norm": (WIDTH,), "head": (WIDTH, VOCABULARY)}
        for name, shape in shapes.items():
            value = torch.tensor(workload.initial(name, shape))
            self.register_parameter(name, torch.nn.Parameter(value))
        self.layers = torch.nn.Sequential(*map(Layer, range(LAYERS)))

    def forward(self, row: torch.Tensor) -> torch.Tensor:
        x = self.layers(functional.embedding(row[None, :-1], self.embed))
        return functional.cross_entropy((normalized(x, self.norm) @ self.head)[0].float(), row[1:])


def own_rows(microbatches: int) -> torch.Tensor:
    rows = workload.rows(microbatches * dist.get_world_size())
    return torch.tensor(rows[dist.get_rank() :: dist.get_world_size()])


def fsdp2(is_hybrid: bool, microbatches: int) -> Prepared:
    model, rows, n = Llama(), own_rows(microbatches), dist.get_world_size()
    shape = {"nodes": n // 2, "data": 2} if is_hybrid else {"data": n}
    mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def step() -> None:
        for i, row in enumerate(rows):
            model.set_requires_all_reduce(i == microbatches - 1)
            (model(row) / microbatches).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: model.head.full_tensor()


def deepspeed_stage_3() -> Prepared:
    import deepspeed

    model, (row,) = Llama(), own_rows(1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
    }
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step() -> None:
        engine.backward(engine(row))
        engine.step()

    return step, lambda: deepspeed.utils.safe_get_full_fp32_param(model.head)


def main() -> None:
    rank, size = int(os.environ["LAUNCH_RANK"]), int(os.environ["LAUNCH_SIZE"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % 2), WORLD_SIZE=str(size))
    # DeepSpeed would otherwise take all ranks for one host's, and sum through shared memory.
    os.environ.update(GLOO_SOCKET_IFNAME="eth0", LOCAL_SIZE="2")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"tcp://{os.environ['LAUNCH_ADDRESS']}", rank=rank, world_size=size
    )
    prepared = {
        "FSDP2, flat": (1, fsdp2(False, 1)),
        "FSDP2, flat, 4 microbatches": (4, fsdp2(False, 4)),
        "FSDP2, hybrid": (1, fsdp2(True, 1)),
        "FSDP2, hybrid, 4 microbatches": (4, fsdp2(True, 4)),
        "DeepSpeed, stage 3": (1, deepspeed_stage_3()),
    }
    facts: dict[str, dict[str, Any]] = {}
    for name, (microbatches, (step, head)) in prepared.items():
        for _ in range(workload.WARM_STEPS):
            step()
        moved, count = (
            workload.moved(head().detach().numpy()),
            sum(x.numel() for x in Llama().parameters()),
        )
        facts[name] = {"moved": moved, "microbatches": microbatches, "size": count}
    steps = {name: step for name, (_, (step, _)) in prepared.items()}
    results = network.timed(steps, dist.barrier, sets_link=rank % 2 == 0)
    if rank == 0:
        print(json.dumps({name: facts[name] | results[name] for name in prepared}))


if __name__ == "__main__":
    main()
