"""Passes that group and move the collectives, so that they overlap the matmuls. In order:

    crossings  gives the collectives between nodes a layer of a scan each to hide behind
    pipeline   moves some of a scanned layer's collectives into the neighbouring iterations
    bucket     merges small collectives
    prefetch   starts gathers earlier and ends reductions later, for layers in a list
    crossings  does the same for those between nodes
    order      adds the barriers that keep XLA from undoing all that

None of them changes the program's results.
"""
