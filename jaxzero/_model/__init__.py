"""ZeRO-2 and ZeRO-3 as two passes over a model's program.

The loss is traced and differentiated on plain arrays, so it never sees a shard, and custom
derivative rules need no care. `gather_pass` then finds what can stay sharded, `reduce_pass` finds
where each gradient can be reduced, and `interpreter` runs the program with the collectives put in.
For a scan over layers whose float32 weights `W` are cast to bf16:

    as traced                                   as run, with W a shard
    for w in W:                                 for w in W:
        x = f(bf16(w), x)                           x = f(all_gather(bf16(w)), x)
    for w in reversed(W):                       for w in reversed(W):
        dw, dx = df(bf16(w), x, dx)                 dw, dx = df(all_gather(bf16(w)), x, dx)
        dW[i] = float32(dw)                         dW[i] = psum_scatter(float32(dw))

`program` is the way in. `gathers` and `sums` say when each collective is sent, and `pipeline` moves
some into a scan's neighbouring turns, so that they overlap products. `gather` has the explicit
`tx.gather` and `tx.layer`, for a step that calls `jax.grad` itself.
"""
