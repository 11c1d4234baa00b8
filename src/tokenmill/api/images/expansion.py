"""Expands each placeholder of a prompt into its picture's tokens."""

import hashlib
import json
import threading
from collections.abc import Sequence
from typing import Any

from tokenmill import checks
from tokenmill.api.images.layouts import Layout, lay_out, processor_class
from tokenmill.config.image_settings import NAME, changed_settings, most_tokens
from tokenmill.config.recent import Recent
from tokenmill.config.vision import VisionConfig
from tokenmill.errors import ValidationError
from tokenmill.plan import PlacedImage
from tokenmill.text.images.pictures import upright_rgb
from tokenmill.text.tokenizer import Tokenizer

PARAMETER = "multi_modal_data"
MAX_COUNTED_TOKENS = 2**22  # in the images of a prompt that is only counted; several times the longest context
_KEPT_BYTES = 256 << 20  # of processed pictures: a conversation sends its own again with every turn


class Expander:
    """Several threads may use it at once."""

    def __init__(self, vision: VisionConfig, tokenizer: Tokenizer) -> None:
        self._vision, self._tokenizer = vision, tokenizer
        self._layouts: Recent[Layout] = Recent(_KEPT_BYTES, lambda layout: layout.num_bytes)
        self._lock = threading.Lock()
        processor_class(vision.family)  # now, and not while other requests are streaming

    def expand(
        self, token_ids: list[int], pictures: Sequence[object], changes: object, longest: int
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """It processes no more pictures once there are more than `longest` tokens, and leaves their placeholders."""
        vision = self._vision
        self._check_count(token_ids.count(vision.placeholder), len(pictures))
        if not pictures:
            return token_ids, ()
        settings = self._settings(changes)
        expanded: list[int] = []
        placed, done = [], 0
        for picture in pictures:
            if len(expanded) > longest:
                break
            at = token_ids.index(vision.placeholder, done)
            layout = self._layout(picture, settings)
            expanded += token_ids[done:at]
            placed += [PlacedImage(len(expanded) + start, image) for start, image in layout.images]
            expanded += layout.token_ids
            done = at + 1
        return expanded + token_ids[done:], tuple(placed)

    def token_ids(self, token_ids: list[int], pictures: Sequence[object], changes: object) -> list[int]:
        """As `expand` gives them, for a prompt that need not fit the context. It holds on to no pixels."""
        placeholder, settings = self._vision.placeholder, self._settings(changes)
        self._check_count(token_ids.count(placeholder), len(pictures))
        spans = (self._layout(picture, settings).token_ids for picture in pictures)
        expanded: list[int] = []
        for token_id in token_ids:
            expanded += next(spans) if token_id == placeholder else (token_id,)
            if len(expanded) > len(token_ids) + MAX_COUNTED_TOKENS:
                raise ValidationError(
                    f"The prompt's images have more than {MAX_COUNTED_TOKENS} tokens, which is the most that are "
                    f"counted. Send fewer, or make them smaller with {NAME}.",
                    parameter=PARAMETER,
                )
        return expanded

    def _check_count(self, num_placeholders: int, num_pictures: int) -> None:
        if num_pictures > (most := self._vision.max_images):
            raise ValidationError(
                f"The prompt has {num_pictures} images, and at most {most} may be provided. "
                "Send fewer, or raise limit_mm_per_prompt.",
                parameter=PARAMETER,
            )
        if num_placeholders != num_pictures:
            name = self._tokenizer.token_text(self._vision.placeholder)
            remedy = (
                "That token is reserved for images. Write it once for each, unexpanded, and nowhere else."
                if num_placeholders > num_pictures
                else "Write one for each image, or use a chat template that does."
            )
            raise ValidationError(
                f"The prompt has {num_placeholders} of the placeholder {name!r}, but {num_pictures} "
                f"image{'' if num_pictures == 1 else 's'}. {remedy}",
                parameter="prompt",
            )

    def _settings(self, changes: object) -> dict[str, Any]:
        vision = self._vision
        settings = changed_settings(vision.family, vision.settings, changes)
        if (tokens := most_tokens(vision.family, settings) or 0) > vision.max_tokens:
            raise ValidationError(
                f"{NAME} allows an image {tokens} tokens, and the engine has room for {vision.max_tokens}. "
                f"Lower the setting, or start the engine with it in its own {NAME}.",
                parameter=NAME,
            )
        return settings

    def _layout(self, given: object, settings: dict[str, Any]) -> Layout:
        picture = upright_rgb(given)
        key = hashlib.sha256(json.dumps([settings, picture.size], sort_keys=True).encode())
        key.update(picture.tobytes())
        with self._lock:
            if (layout := self._layouts.get(key.digest())) is not None:
                return layout
        try:
            layout = lay_out(picture, settings, self._vision, self._tokenizer)
        except (ValueError, ArithmeticError) as error:
            raise ValidationError(
                f"The model's processor cannot take an image of {picture.width} by {picture.height} pixels "
                f"({checks.one_line(error)}). Crop or pad it, or change {NAME}.",
                parameter=PARAMETER,
            ) from None
        with self._lock:
            self._layouts.put(key.digest(), layout)
        return layout
