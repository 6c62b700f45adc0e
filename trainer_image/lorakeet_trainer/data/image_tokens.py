"""How token ids say which image they stand for.

A model gives every image the same placeholder token. In our sequences each placeholder is replaced by IMAGE plus the
image's number. So rows share a prefix, in training and in the KV cache, only if they have the same image.
"""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

IMAGE = 1 << 30

Ids = NDArray[np.uint32]


def is_image(ids: Ids) -> NDArray[np.bool_]:
    return (ids & IMAGE) > 0


def without_images(ids: Ids) -> Ids:
    return ids[~is_image(ids)]


def image_numbers(ids: Ids) -> NDArray[np.int64]:
    """Returns the image number of each image token."""
    return (ids[is_image(ids)] & (IMAGE - 1)).astype(np.int64)


def distinct_images(ids: Ids) -> list[int]:
    """Returns the numbers of the images, in order of first appearance."""
    return list(dict.fromkeys(image_numbers(ids).tolist()))


def decode_prompt(decoder: Tokenizer, ids: Ids) -> str:
    """Decodes tokens for people and graders to read. A run of image tokens is shown as its length."""
    if not is_image(ids).any():
        return str(decoder.decode(ids.tolist(), skip_special_tokens=False))
    runs = [(image, list(run)) for image, run in groupby(ids.tolist(), lambda token: token >= IMAGE)]
    return "".join(
        f"[{len(run)} image tokens]" if image else decoder.decode(run, skip_special_tokens=False) for image, run in runs
    )
