"""Opens an image file as the upright RGB picture that a viewer shows."""

import base64
import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lorakeet_trainer.data import limits
from lorakeet_trainer.data.types import ImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Not EPS, which Pillow passes to Ghostscript.
_THUMBNAIL_SIZE = (160, 160)
_TOO_MANY_PIXELS = f"has over {limits.IMAGE_PIXELS // 10**6} million pixels; scale it down"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Our own limit is lower.


def open_image(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise ImageError(_TOO_MANY_PIXELS)
        # Cameras add previews and depth maps to a JPEG as further frames.
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
            raise ImageError("has several pages or frames; save each that the model should see as a file")
        return _as_rgb(ImageOps.exif_transpose(image))
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file; convert it") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise ImageError(f"is damaged ({str(error)[:100]}); copy it again") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ImageError("has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip it to nearly all white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # On white, as transformers does.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail_url(content: bytes) -> str:
    image, file = open_image(content), io.BytesIO()
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(file, "WEBP", quality=60)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
