"""An image is fitted to the providers' limits as it enters a session."""

import base64
import random
from io import BytesIO

import pytest
from PIL import Image

from veil.core import images
from veil.core.errors import ToolError


def saved(bitmap, format="PNG", **options):
    file = BytesIO()
    bitmap.save(file, format, **options)
    return file.getvalue()


def opened(image):
    bitmap = Image.open(BytesIO(base64.b64decode(image.data)))
    assert image.media_type == bitmap.get_format_mimetype()
    return bitmap


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_one_that_fits_is_kept_and_one_that_is_cut_short_is_refused(format):
    data = saved(Image.radial_gradient("L"), format)
    assert base64.b64decode(images.encode(data).data) == data
    with pytest.raises(ToolError, match="damaged"):
        images.encode(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("1", 1, "PNG", (255, 255, 255, 255)),
        ("I;16", 0x8000, "PNG", (128, 128, 128, 255)),
        ("LA", (0, 0), "PNG", (0, 0, 0, 0)),
        ("P", "blue", "GIF", (0, 0, 255, 255)),
        ("CMYK", (0, 0, 0, 255), "JPEG", (0, 0, 0, 255)),
    ],
)
def test_scaling_keeps_the_colours(mode, colour, format, expected):
    fitted = opened(images.encode(saved(Image.new(mode, (4000, 1), colour), format)))
    assert (fitted.size, fitted.convert("RGBA").getpixel((9, 0))) == ((2000, 1), expected)


def test_a_damaged_colour_profile_is_dropped():
    bitmap = Image.radial_gradient("L")
    data = saved(bitmap, icc_profile=b"colours").replace(b"ICC Profile", b"ICC Profila")
    assert base64.b64decode(images.encode(data).data) == saved(bitmap)


def test_a_photo_stays_upright_and_an_animation_is_stilled():
    tags = Image.Exif()
    tags[0x112] = 6
    assert opened(images.encode(saved(Image.new("RGB", (4000, 40)), "JPEG", exif=tags))).size == (20, 2000)
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    still = opened(images.encode(saved(red, "GIF", save_all=True, append_images=[blue])))
    assert (still.n_frames, still.getpixel((0, 0))) == (1, (255, 0, 0))


def test_the_worst_noise_comes_out_small_enough():
    bands = [Image.frombytes("1", (2000, 2000), random.Random(n).randbytes(500_000)) for n in range(3)]
    noise = Image.merge("RGB", [band.convert("L") for band in bands])
    assert len(images.encode(saved(noise, "JPEG", quality=100)).data) <= 5_000_000


def test_too_many_pixels_are_refused_by_the_header_alone():
    with pytest.raises(ToolError, match="40,000,000 pixels"):
        images.encode(saved(Image.new("1", (10_000, 10_000)), compress_level=1)[:200])
