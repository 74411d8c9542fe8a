"""Text for the examples, and batches of it."""

import codecs
import re
import sys
from pathlib import Path

import numpy as np

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | None) -> str:
    """The file's text with Unix line ends, or with no file the English that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(
            next((e for mark, e in MARKS.items() if data.startswith(mark)), "utf-8-sig")
        )
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path} is not valid {error.encoding.upper()} at line {line}. Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return re.sub("\r+\n|\r", "\n", text)


class Corpus:
    """Rows of `context + 1` tokens. The last tenth of the text is held out."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self.window = np.arange(context + 1)
        held = max(len(tokens) // 10, len(self.window))
        if len(tokens) < held + 2 * len(self.window):
            sys.exit(f"The text has {len(tokens)} tokens. Give at least {3 * len(self.window)}.")
        self.train, self.held = np.split(tokens.astype(np.int32), [-held])

    def batch(self, step: int, rows: int) -> np.ndarray:
        """It depends on the step alone, so a resumed run sees the same data."""
        starts = np.random.default_rng(step).integers(
            len(self.train) - len(self.window) + 1, size=rows
        )
        return self.train[starts[:, None] + self.window]

    def held_out(self, rows: int) -> np.ndarray:
        starts = np.linspace(0, len(self.held) - len(self.window), rows).astype(int)
        return self.held[starts[:, None] + self.window]
