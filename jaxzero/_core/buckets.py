"""Which leaves travel in the same collective. Arithmetic on sizes only."""

import dataclasses
from collections.abc import Hashable, Iterable

# Offsets into a buffer are 32-bit in parts of XLA. The margin leaves room for alignment.
_MOST_ELEMENTS = 2**31 - 2**27


@dataclasses.dataclass(frozen=True)
class BucketLimits:
    """A bucket holds at most `bucket` elements, and a leaf of more than `leaf` travels alone."""

    bucket: int
    leaf: int


# The measurements behind these are in docs/performance.md.
_AUTO = {
    "cpu": BucketLimits(bucket=2**20, leaf=2**16),
    "gloo": BucketLimits(bucket=2**20, leaf=2**19),  # CPUs in several processes.
    "gpu": BucketLimits(bucket=2**25, leaf=2**20 - 1),
    "tpu": BucketLimits(bucket=2**25, leaf=2**20 - 1),
}


def bucket_limits(group_bucket_size: int | str, backend: str) -> BucketLimits:
    if isinstance(group_bucket_size, str):
        return _AUTO[backend]
    size = min(int(group_bucket_size), _MOST_ELEMENTS)
    return BucketLimits(bucket=size, leaf=size)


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
