"""An image as a viewer would show it: upright, in 8-bit RGB, and on white where it is transparent."""

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.text.images import limits
from tokenmill.text.images.limits import image_error

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows dozens more, which are rarely tested, and one of which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ORIENTATION_TAG = 0x0112
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def open_picture(data: bytes) -> "Image":
    """Reads only the header, so the size is known before any pixel is decoded. An animation is at its first frame."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with _refusing_faults():
        try:
            return Image.open(io.BytesIO(data), formats=formats)
        except UnidentifiedImageError:
            kind = "HEIC" if data[4:11] == b"ftyphei" else "broken, or of an unknown format"
            raise image_error(f"The image is {kind}. Send one of {', '.join(formats)}.") from None


def upright_rgb(image: object) -> "Image":
    """Takes any Pillow image, and leaves it unchanged. Its own result comes back as it is."""
    from PIL import Image

    if not isinstance(image, Image.Image):
        raise image_error(f"An image is of type {type(image).__name__}. Pass a PIL image, or in a chat a URL.")
    if not 0 < image.width * image.height <= limits.MAX_IMAGE_PIXELS:
        raise _wrong_size(f"is {image.width} by {image.height} pixels")
    with _refusing_faults():
        image.load()
        picture = _on_white(_in_8_bits(image))
        if turn := _turn_of(image):
            picture = picture.transpose(Image.Transpose[turn])
    if picture is not image:
        picture.info = {}  # or it would be turned again
    return picture


def _turn_of(image: "Image") -> str | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # viewers pass over broken metadata too
        return None


def _in_8_bits(image: "Image") -> "Image":
    """Pillow would clip deep greys to white. The range of 32-bit integers and floats is judged from their values."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, np.float32))
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((each for each in whites if values.max() <= each), values.max())
    grey = (values * (255 / white)).clip(0, 255).round().astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    picture = Image.new("RGB", image.size, "white")
    picture.paste(layer, mask=layer)
    return picture


@contextlib.contextmanager
def _refusing_faults() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except ValidationError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _wrong_size("has too many pixels") from None
    except Exception as error:  # Pillow's readers raise errors of many kinds
        raise image_error(f"The image is broken ({checks.one_line(error)[:200]}). Save it again.") from None


def _wrong_size(fault: str) -> ValidationError:
    return image_error(f"The image {fault}, and the limit is 1 to {limits.MAX_IMAGE_PIXELS:,} pixels. Resize it.")
