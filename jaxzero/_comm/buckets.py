"""Which leaves are sent in the same collective. Arithmetic on sizes only."""

import dataclasses
from collections.abc import Hashable, Iterable

# Offsets into a buffer are 32-bit in parts of XLA. The margin leaves room for alignment.
MOST_ELEMENTS = 2**31 - 2**27


@dataclasses.dataclass(frozen=True)
class BucketLimits:
    """A bucket holds at most `bucket` elements, and a leaf of more than `leaf` is sent alone."""

    bucket: int
    leaf: int


def fill_buckets(
    leaves: Iterable[tuple[int, Hashable, int]], limits: BucketLimits
) -> list[list[int]]:
    """Groups `(index, kind, size)` leaves in order, one kind to a bucket, and returns the indices.

    No leaf is cut. Buckets come in the order in which their last leaf arrives, which is when
    they can be sent.
    """
    closing: dict[int, list[int]] = {}  # By last leaf; a dict keeps the order of insertion.
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, kind, size in leaves:
        bucket: list[int] = []
        if size <= limits.leaf:
            bucket, used = filling.get(kind, ([], 0))
            if used + size > limits.bucket:
                bucket, used = [], 0
            filling[kind] = bucket, used + size
        if bucket:
            del closing[bucket[-1]]
        bucket.append(index)
        closing[index] = bucket
    return list(closing.values())
