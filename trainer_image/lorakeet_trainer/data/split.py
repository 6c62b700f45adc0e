"""Holds out validation rows by a hash of their content.

Identical rows end up in the same split, whatever their order in the file.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_ROWS = 500
DEFAULT_MIN_ROWS = 10  # With fewer rows, a validation score is not worth the lost training data.


def content_hash(content: str) -> int:
    return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest())


def validation_mask(hashes: NDArray[np.uint64], fraction: float | None) -> NDArray[np.bool_]:
    """Marks the rows with the lowest hashes. One distinct row always stays for training."""
    distinct = np.unique(hashes)
    if fraction is None:
        enough = len(distinct) >= DEFAULT_MIN_ROWS
        fraction = min(DEFAULT_FRACTION, DEFAULT_MAX_ROWS / len(distinct)) if enough else 0
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1) if fraction else 0
    mask: NDArray[np.bool_] = hashes < distinct[count]
    return mask


def grouped_by_image(hashes: NDArray[np.uint64], image_hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Gives the rows that have the same images one hash, so that they are held out together.

    An image in over a tenth of the rows, such as a logo, groups nothing: holding it out would cost too many rows.
    """
    _, groups, sizes = np.unique(image_hashes, return_inverse=True, return_counts=True)
    return np.where((image_hashes > 0) & (sizes[groups] * DEFAULT_MIN_ROWS <= len(hashes)), image_hashes, hashes)
