"""Turns a text model's request into tokens, before it is queued: the scheduler's budget counts them."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from featurectl.inference_hooks import artifacts
from featurectl.inference_hooks.batch import Batch, bounds_of

TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class TextModel:
    pooling: Literal["mean", "first", "max", "head"]
    """`head` is the model's own classifier."""
    normalize: bool
    max_tokens: int
    has_segments: bool
    is_packed: bool
    """Packed sequences have been seen to give the results of padded ones."""


class Tokens:
    def __init__(self, folder: Path, max_tokens: int) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception:
            raise artifacts.damaged(folder / TOKENIZER) from None
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens)

    def __call__(self, texts: list[str] | list[tuple[str, str]]) -> Batch:
        encoded = self._tokenizer.encode_batch_fast(texts)
        ids, segments = [one.ids for one in encoded], [one.type_ids for one in encoded]
        arrays = [np.fromiter(chain.from_iterable(lists), np.int64) for lists in (ids, segments)]
        return Batch(arrays, bounds_of(list(map(len, ids))))
