"""Reads an image file as a viewer would show it."""

import warnings
from pathlib import Path

from attnmux.errors import AttnmuxError, InputError, first_line

try:
    from PIL import Image, ImageOps, UnidentifiedImageError
except ModuleNotFoundError:
    raise AttnmuxError("--image needs pillow: install attnmux with its 'hf' extra") from None


def read_image(file: Path) -> Image.Image:
    """The image is in RGB, turned upright, and white where it was transparent."""
    if str(file).startswith(("http:/", "https:/")):
        raise InputError("--image takes a file, not an address; download the image first")
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(file) as stored,
        ):
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Converting would clip the levels, not scale them.
                image = image.convert("I").point(lambda level: level / 257)
            image = image.convert("RGBA")
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise InputError(f"{file} has more than {Image.MAX_IMAGE_PIXELS:,} pixels, the limit") from None
    except UnidentifiedImageError:
        raise InputError(f"{file} is not an image of a known format; save it as PNG or JPEG") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {file}: {cause}") from error
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
