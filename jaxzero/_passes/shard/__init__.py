"""Passes that put the weights and the gradients on shards, and add the collectives. In order:

    partial_sums   has each device sum a gradient over its own rows only
    shards         keeps work that involves only weights, such as a cast, on their shards
    rederive       computes a derived weight again in the backward pass, so that it is not kept
    operands       resplits or gathers a loop's operands, as `shards` has decided
    reduce         adds a reduce-scatter for each gradient, where that gradient is made
    embeddings     sends an embedding's rows in place of its table
    gather         adds an all-gather for each weight, just before it is used
    node_weights   gathers between the nodes first, and keeps the result if there is room
    node_sums      sums inside the nodes first, and keeps the result if there is room

`accumulate` runs after them, and adds each reduced gradient to its total over the microbatches.
"""
