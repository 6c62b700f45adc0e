"""Translates data.maxImagePixels into an image processor's own settings, and writes those into its config files."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from lorakeet.api.base import Json

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # The only budgets that Gemma 4's processor takes.


def bounded_settings(image_processor: Any, pixels: int) -> Json:
    """Returns the settings to change, which never raise a limit. Preflight checks the result on a large image."""
    own = image_processor.to_dict()
    size = {name: value for name, value in dict(own.get("size") or {}).items() if value}
    if "max_image_size" in own and "do_image_splitting" in own:  # Tiles, and one more for the whole image.
        tile = own["max_image_size"]["longest_edge"]
        tiles_per_side = math.isqrt(max(1, pixels // tile**2 - 1))
        edge = min(size["longest_edge"], tiles_per_side * tile)
        return {"size": {"longest_edge": edge}, "do_image_splitting": own["do_image_splitting"] and edge > tile}
    if "max_soft_tokens" in own:
        limit = min(own["max_soft_tokens"], pixels // (own["patch_size"] * own["pooling_kernel_size"]) ** 2)
        return {"max_soft_tokens": max((each for each in _SOFT_TOKENS if each <= limit), default=_SOFT_TOKENS[0])}
    if "merge_size" in own and size.keys() == {"shortest_edge", "longest_edge"}:  # Despite their names, both are areas.
        least, most = min(size["shortest_edge"], pixels // 4), min(size["longest_edge"], pixels)
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}
    if size.keys() == {"longest_edge"}:
        unit = 2 * own["patch_size"] if isinstance(own.get("patch_size"), int) else 1  # Sides are rounded up to this.
        return {"size": {"longest_edge": min(size["longest_edge"], max(unit, math.isqrt(pixels) // unit * unit))}}
    if "max_patches" in own and size.keys() == {"height", "width"}:  # Tiles, and one more for the whole image.
        return {"max_patches": min(own["max_patches"], max(1, pixels // (size["height"] * size["width"]) - 1))}
    return {}


def export_processor(base: Path, target: Path, processor_class: str, settings: Json) -> None:
    """Copies the base's files with only `settings` changed, so that older versions of transformers still read them."""
    for name in (name for name in PROCESSOR_FILES if (base / name).is_file()):
        content = json.loads((base / name).read_bytes())
        changed = content | {"processor_class": processor_class}  # An adapter has no config.json to infer it from.
        if name == PROCESSOR_FILES[0]:
            changed |= settings
        elif "image_processor" in content:
            changed["image_processor"] = content["image_processor"] | settings
        if changed == content:
            shutil.copyfile(base / name, target / name)
        else:
            (target / name).write_text(json.dumps(changed, indent=2))
