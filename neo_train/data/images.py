"""Image files to upright 8-bit RGB, at the size that the model takes."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from neo_train.config import TOKEN_SIDE
from neo_train.data.record import File, Kind, Shape, check_size
from neo_train.errors import BadSample

Image.MAX_IMAGE_PIXELS = None  # `check_size` holds our own limit
warnings.filterwarnings("ignore", module=r"PIL\.")  # about damaged metadata, which does not change the pixels
Image.init()
FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM") if name in Image.OPEN
]
SUFFIXES = {suffix for suffix, name in Image.EXTENSION.items() if name in (*FORMATS, "MPO")}

# By EXIF orientation: the axes to flip, after swapping the two from 5 on.
_FLIPS = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)}


def resized_size(height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """NEO's rule, in its order of operations: another order rounds some sizes differently."""
    side = TOKEN_SIDE
    new_height, new_width = max(side, round(height / side) * side), max(side, round(width / side) * side)
    if new_height * new_width > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        return max(side, math.floor(height / shrink / side) * side), max(side, math.floor(width / shrink / side) * side)
    if new_height * new_width < min_pixels:
        grow = math.sqrt(min_pixels / (height * width))
        return math.ceil(height * grow / side) * side, math.ceil(width * grow / side) * side
    return new_height, new_width


def probe(file: File) -> Shape:
    """The upright size, from the header alone."""
    with _opened(file.name, file.read()) as (image, orientation):
        width, height = image.size
    return Shape(Kind.image, width, height) if orientation >= 5 else Shape(Kind.image, height, width)


def decode(file: File) -> np.ndarray:
    """uint8 [height, width, 3], perhaps as a turned view. An animation gives its first frame."""
    content, stored = file.read(), None
    with _opened(file.name, content) as (image, orientation):
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            import simplejpeg

            with suppress(ValueError):  # it also refuses harmless flaws; Pillow tells them from real damage
                stored = simplejpeg.decode_jpeg(content)
        if stored is None:
            stored = np.array(_on_white(image))
    return np.flip(stored.swapaxes(0, 1) if orientation >= 5 else stored, _FLIPS[orientation])


def upright(image: Image.Image) -> np.ndarray:
    """As `decode`, for an image that is open already."""
    return np.array(_on_white(ImageOps.exif_transpose(image)))


def resize(picture: np.ndarray, height: int, width: int) -> Tensor:
    """Antialiased bicubic on the 8-bit values, as Pillow does it but several times faster.

    A turned view is resized as it lies in memory, and only the result is turned.
    """
    rows, columns = picture.shape[:2]
    # Each pass rounds, so their order shows. Pillow 13 takes the vertical one first when it removes far more.
    is_vertical_first = rows - height > max(0, 2 * (columns - width))
    flips = tuple(axis for axis in (0, 1) if picture.strides[axis] < 0)
    stored = np.flip(picture, flips)
    if abs(picture.strides[0]) < abs(picture.strides[1]):
        resized = _bicubic(stored.swapaxes(0, 1), width, height, not is_vertical_first).swapaxes(0, 1)
    else:
        resized = _bicubic(stored, height, width, is_vertical_first)
    return torch.from_numpy(np.ascontiguousarray(np.flip(resized, flips)).view(np.uint8))


def _bicubic(picture: np.ndarray, height: int, width: int, is_vertical_first: bool) -> np.ndarray:
    """[height, width, 1] whole pixels, which NumPy moves faster than their three bytes."""
    planes = torch.from_numpy(np.ascontiguousarray(picture))[None].permute(0, 3, 1, 2)
    sizes = [(height, picture.shape[1])] if is_vertical_first else []  # one call takes the horizontal pass first
    for size in (*sizes, (height, width)):
        if planes.shape[2:] != size:
            planes = F.interpolate(planes, size, mode="bicubic", antialias=True)
    return np.ascontiguousarray(planes[0].permute(1, 2, 0).numpy()).view("V3")


@contextmanager
def _opened(name: str, content: bytes) -> Iterator[tuple[Image.Image, int]]:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            check_size(name, image.height, image.width)
            yield image, _orientation(image)
    except UnidentifiedImageError:
        raise BadSample(f"{name} is not an image in a known format ({', '.join(FORMATS)})") from None
    except BadSample:
        raise
    except Exception as error:  # Pillow's parsers raise almost any type on damaged files
        raise BadSample(f"{name} cannot be decoded: {error}") from None


def _orientation(image: Image.Image) -> int:
    # Asking a PNG that has no EXIF would decode it. Pillow turns TIFFs upright by itself.
    if "exif" not in image.info or image.format == "TIFF":
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers ignore damaged EXIF too
        return 1
    return int(orientation) if orientation in _FLIPS else 1


def _on_white(image: Image.Image) -> Image.Image:
    """8-bit RGB. A plain `convert` would clip 16-bit grey to white and show what transparency hides."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        values = np.array(image)
        if values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        grey = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")
