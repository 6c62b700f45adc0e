"""An image file, as cameras, scanners and editors save it, opens as the picture that a viewer shows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lorakeet_trainer.data import limits
from lorakeet_trainer.data.images.decode import open_image
from lorakeet_trainer.data.types import ImageError
from tests.support.vision import as_bytes, picture

UPRIGHT = picture(0, (48, 24))
GREY = UPRIGHT.convert("L")
# EXIF orientation, and how the camera stored the picture.
STORED = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def distance(content, expected):
    image = open_image(content)
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_is_applied(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    assert (
        distance(as_bytes(UPRIGHT.transpose(Image.Transpose[STORED[orientation]]), kind, exif=exif, **options), UPRIGHT)
        < 1
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (as_bytes(GREY), GREY),
        (as_bytes(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (as_bytes(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "TIFF"), GREY),
        (as_bytes(UPRIGHT.convert("CMYK"), "JPEG", quality=100), UPRIGHT),
        (as_bytes(UPRIGHT.convert("CMYK"), "TIFF"), UPRIGHT),
        (as_bytes(UPRIGHT.quantize(), "GIF"), UPRIGHT),
        (as_bytes(UPRIGHT, "BMP"), UPRIGHT),
        (as_bytes(GREY.convert("1"), "TIFF", compression="group4"), GREY.convert("1")),
        (as_bytes(UPRIGHT, "MPO", save_all=True, append_images=[picture(1)], quality=100, subsampling=0), UPRIGHT),
    ],
    ids=["grey", "16-bit PNG", "16-bit TIFF", "CMYK JPEG", "CMYK TIFF", "palette", "BMP", "fax", "phone JPEG"],
)
def test_every_colour_mode_gives_the_same_picture(content, expected):
    assert distance(content, expected) < 1


def test_transparent_pixels_are_white_and_not_their_hidden_colour():
    white, palette = Image.new("RGB", (8, 8), "white"), Image.new("P", (8, 8), 0)
    for content in (
        as_bytes(Image.new("RGBA", (8, 8))),
        as_bytes(Image.new("LA", (8, 8))),
        as_bytes(palette, transparency=0),
    ):
        assert distance(content, white) == 0
    assert distance(as_bytes(Image.new("RGBA", (8, 8), (0, 0, 0, 128))), Image.new("L", (8, 8), 127)) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a PNG"),
        (b"<html>Sign in</html>", "is not a PNG"),
        (as_bytes(UPRIGHT, "EPS"), "is not a PNG"),
        (as_bytes(picture(0, (400, 400)), "JPEG")[:-900], "is damaged"),
        (as_bytes(UPRIGHT, "TIFF", save_all=True, append_images=[picture(1)]), "several pages"),
        (as_bytes(GREY.convert("F"), "TIFF"), "32-bit"),
        (as_bytes(Image.new("1", (8001, limits.IMAGE_PIXELS // 8000))), "over 64 million pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_says_why(content, message):
    with pytest.raises(ImageError, match=message):
        open_image(content)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_opens_or_is_refused_but_never_crashes(kind, place, noise):
    content = as_bytes(UPRIGHT, kind)
    try:
        mode = open_image(content[:place] + noise + content[place + len(noise) :]).mode
    except ImageError:
        mode = "RGB"
    assert mode == "RGB"
