"""Packs rendered chats into rows, and draws batches of rows."""

import bisect
import hashlib
import sys
from collections.abc import Collection

import numpy as np

from finetuner.rendering import Sequence

# A batch has "tokens", "is_answer" and "positions", each of shape (row, token). A position of 0
# starts a sequence. Padding has that position too, so no token attends to it.
Batch = dict[str, np.ndarray]
Row = list[Sequence]

MOST_HELD_OUT = 256


def pack(sequences: list[Sequence], width: int) -> list[Row]:
    """Best-fit decreasing: each sequence, longest first, joins the fullest row that has room."""
    rows: list[Row] = []
    rooms: list[tuple[int, int]] = []  # Each row's free tokens and its index, in order.
    for sequence in sorted(sequences, key=lambda sequence: -len(sequence.tokens)):
        if (best := bisect.bisect_left(rooms, (len(sequence.tokens), 0))) == len(rooms):
            rooms.append((width, len(rows)))
            rows.append([])
        room, index = rooms.pop(best)
        rows[index].append(sequence)
        bisect.insort(rooms, (room - len(sequence.tokens), index))
    return rows


def as_batch(rows: list[Row], width: int) -> Batch:
    tokens, positions = np.zeros((2, len(rows), width), np.int32)
    is_answer = np.zeros((len(rows), width), bool)
    for i, row in enumerate(rows):
        end = 0
        for sequence in row:
            span = slice(end, end := end + len(sequence.tokens))
            tokens[i, span], is_answer[i, span] = sequence
            positions[i, span] = np.arange(len(sequence.tokens))
    # A first token would be predicted from the sequence before it.
    return {"tokens": tokens, "positions": positions, "is_answer": is_answer & (positions > 0)}


def real_tokens(batch: Batch) -> int:
    """Counts the tokens that are not padding.

    Padding and each sequence's first token both have position 0, so the first tokens are counted
    by the second ones, at position 1.
    """
    return int(np.sum(batch["positions"] > 0) + np.sum(batch["positions"] == 1))


class Rows:
    """Chats cut to `context` tokens, in rows of `width`. A tenth are held out, up to a limit.

    Without `packs`, a row has one sequence, and is only as wide as the longest needs. `ends`
    are the tokens that end an answer, at which the exported model must stop.
    """

    def __init__(
        self,
        chats: list[list[Sequence]],
        context: int,
        packs: bool = True,
        ends: Collection[int] = (),
    ) -> None:
        self.ends = ends
        if (wanted := sum(map(bool, chats))) < 2:
            sys.exit(f"There are {wanted} chats to learn from. Give at least 2: one is held out.")
        cut = [[Sequence(*(x[:context] for x in sequence)) for sequence in c] for c in chats]
        kept = [x for c in cut if (x := [s for s in c if s.is_answer[1:].any()])]
        if len(kept) < 2:
            sys.exit(
                f"Of {wanted} chats, {len(kept)} have an answer in the first {context} tokens. "
                "Raise --context."
            )
        sequences = [sequence for chat in kept for sequence in chat]
        longest = max(len(sequence.tokens) for sequence in sequences)
        self.width = context if packs else longest + longest % 2  # cuDNN needs an even width.
        self.largest_token = max(sequence.tokens.max() for sequence in sequences)
        self.digest = _digest(sequences, longest)

        def rows_of(chosen: np.ndarray) -> list[Row]:
            own = [sequence for i in chosen for sequence in kept[i]]
            return pack(own, context) if packs else [[sequence] for sequence in own]

        order = np.random.default_rng(0).permutation(len(kept))
        held, train = np.split(order, [np.clip(len(kept) // 10, 1, MOST_HELD_OUT)])
        self.held, self.train = rows_of(held), rows_of(train)

        filled = sum(len(sequence.tokens) for row in self.train for sequence in row)
        too_long = sum(any(len(s.tokens) > context for s in chat) for chat in chats)
        notes = {
            f"are longer than {context} tokens, and are cut": too_long,
            "of those have no answer by then, and are left out": wanted - len(kept),
            'are left out by their "label" or "weight"': len(chats) - wanted,
            "take several sequences, as the template rewrites earlier turns": sum(
                len(chat) > 1 for chat in kept
            ),
        }
        self.summary = (
            f"{len(train)} chats to train on, in {len(self.train)} rows of {self.width} tokens "
            f"that are {filled / len(self.train) / self.width:.0%} full. {len(held)} are held out."
        ) + "".join(f" {count} {note}." for note, count in notes.items() if count)

    def batch(self, step: int, rows: int) -> Batch:
        """Each epoch has its own order. A batch depends on the step alone, so a run can resume."""
        epochs, places = np.divmod(step * rows + np.arange(rows), len(self.train))
        orders = {e: np.random.default_rng(e).permutation(len(self.train)) for e in set(epochs)}
        chosen = [orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)]
        return as_batch([self.train[i] for i in chosen], self.width)

    def held_out(self, rows: int) -> list[Batch]:
        """Returns batches with every held-out chat once. Empty rows fill the last batch."""
        held = self.held + [[]] * (-len(self.held) % rows)
        return [as_batch(held[i : i + rows], self.width) for i in range(0, len(held), rows)]


def _digest(sequences: list[Sequence], width: int) -> str:
    """Hashes the tokens and the answer masks. Checkpoints store this, so it must be stable."""
    digests = hashlib.sha256(), hashlib.sha256()
    for sequence in sequences:
        for digest, x in zip(digests, sequence, strict=True):
            digest.update(x.tobytes().ljust(width * x.itemsize, b"\0"))
    return "".join(digest.hexdigest()[:8] for digest in digests)
