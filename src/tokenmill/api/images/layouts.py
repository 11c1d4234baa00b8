"""What each family's image processor makes of a picture, and where that goes among the prompt's tokens."""

import hashlib
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from tokenmill.config.image_settings import VisionFamily
from tokenmill.config.vision import VisionConfig
from tokenmill.errors import ValidationError
from tokenmill.plan import Image
from tokenmill.text.tokenizer import Tokenizer

Piece = int | str | Image  # a token, a text, or an image's tokens
_UNSCALED = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}  # a quarter of the bytes


class Layout(NamedTuple):
    """All that takes the place of one placeholder."""

    token_ids: list[int]
    images: list[tuple[int, Image]]  # each with the place of its first token

    @property
    def num_bytes(self) -> int:
        return sum(len(image.pixels) for _, image in self.images)


def _smolvlm(processor: Any, picture: Any, vision: VisionConfig) -> list[Piece]:
    """Tiles, row by row, then the whole picture at the size of one."""
    made = processor([[picture]], return_row_col_info=True, do_pad=True, **_UNSCALED)
    side, mark = round(vision.max_tokens**0.5), "<fake_token_around_image>"
    tiles = (_image(processor, tile.reshape(1, 3, -1), side, side) for tile in made["pixel_values"][0])
    pieces: list[Piece] = []
    text = ""
    for row in range(made["rows"][0][0]):
        for column in range(made["cols"][0][0]):
            pieces += [f"{text}{mark}<row_{row + 1}_col_{column + 1}>", next(tiles)]
            text = ""
        text = "\n"
    return [*pieces, f"{text * 2}{mark}<global-img>", next(tiles), mark]


def _qwen3_5(processor: Any, picture: Any, vision: VisionConfig) -> list[Piece]:
    made = processor([picture], **_UNSCALED)
    patches, (rows, columns) = made["pixel_values"], made["image_grid_thw"][0, 1:] // processor.merge_size
    return [_image(processor, patches.reshape(len(patches), 3, -1), rows, columns)]


def _gemma4(processor: Any, picture: Any, vision: VisionConfig) -> list[Piece]:
    """Without the patches that pad it to the budget."""
    assert vision.brackets is not None
    made = processor([picture], **_UNSCALED)
    columns, rows = made["image_position_ids"][0].max(axis=0) + 1
    if max(rows, columns) > json.loads(vision.config_json)["vision_config"].get("position_embedding_size", 10240):
        raise ValidationError(
            f"An image of {picture.width} by {picture.height} pixels is too long and thin for this model. Crop it.",
            parameter="multi_modal_data",
        )
    patches, pool = made["pixel_values"][0, : rows * columns], processor.pooling_kernel_size
    image = _image(processor, patches.reshape(-1, 3, 1), rows // pool, columns // pool)
    return [vision.brackets[0], image, vision.brackets[1]]


_FAMILIES: dict[VisionFamily, tuple[str, str, Callable[[Any, Any, VisionConfig], list[Piece]]]] = {
    "smolvlm": ("idefics3", "Idefics3ImageProcessorPil", _smolvlm),
    "qwen3_5": ("qwen2_vl", "Qwen2VLImageProcessorPil", _qwen3_5),
    "gemma4": ("gemma4", "Gemma4ImageProcessorPil", _gemma4),
}


def processor_class(family: VisionFamily) -> Any:
    """From its own module, since some versions offer it at the top only with torchvision. The import takes seconds."""
    module, name, _ = _FAMILIES[family]
    return getattr(import_module(f"transformers.models.{module}.image_processing_pil_{module}"), name)


def lay_out(picture: Any, settings: dict[str, Any], vision: VisionConfig, tokenizer: Tokenizer) -> Layout:
    processor = processor_class(vision.family).from_dict(settings)
    layout = Layout([], [])
    for piece in _FAMILIES[vision.family][2](processor, picture, vision):
        if isinstance(piece, Image):
            layout.images.append((len(layout.token_ids), piece))
            layout.token_ids.extend([vision.placeholder] * piece.num_tokens)
        else:
            layout.token_ids.extend(
                [piece] if isinstance(piece, int) else tokenizer.encode(piece, add_special_tokens=False)
            )
    return layout


def _image(processor: Any, values: Any, rows: int, columns: int) -> Image:
    """`values` is [any, channels, any], of whole numbers up to 255."""
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    deviation = np.broadcast_to(np.array(deviation), 3)
    gains = (processor.rescale_factor if processor.do_rescale else 1.0) / deviation
    form = (int(rows), int(columns), len(values), tuple(gains.tolist()), tuple((-np.array(mean) / deviation).tolist()))
    pixels = values.astype(np.uint8).tobytes()
    digest = hashlib.sha256(repr(form).encode())
    digest.update(pixels)
    return Image(digest.digest(), pixels, *form)
