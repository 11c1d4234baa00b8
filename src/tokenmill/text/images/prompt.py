"""A conversation that may hold images, as a prompt for the intake. Only `ChatPrompt.read` is slow."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill.config.engine import EngineConfig
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ValidationError
from tokenmill.text.chat import ChatOptions, Templates, render_chat
from tokenmill.text.images import limits
from tokenmill.text.images.limits import image_error
from tokenmill.text.images.pictures import open_picture, upright_rgb
from tokenmill.text.images.sources import opener_of
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, repr=False)
class ChatPrompt:
    text: str  # with the template's placeholder for each image
    images: list[object]  # URLs or Pillow images, in the placeholders' order
    args: EngineArgs

    def read(self, mm_processor_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Fetches and decodes the images."""
        if not self.images:
            return {"prompt": self.text}
        pictures = {"image": self._pictures()}
        return {"prompt": self.text, "multi_modal_data": pictures, "mm_processor_kwargs": mm_processor_kwargs}

    def _pictures(self) -> list["Image"]:
        openers, pictures = {}, []
        for index, image in enumerate(self.images):  # nothing is fetched unless everything may be
            if isinstance(image, str):
                with self._blaming(index):
                    openers[index] = opener_of(image, self.args)
        num_bytes, num_pixels, start = 0, 0, time.monotonic()
        for index, image in enumerate(self.images):
            with self._blaming(index):
                if index in openers:
                    _check_total(time.monotonic() - start, limits.MAX_PROMPT_SECONDS, "seconds to read")
                    image = opened = open_picture(data := openers[index]())
                    _check_total(num_bytes := num_bytes + len(data), limits.MAX_PROMPT_BYTES, "bytes")
                    if (size := opened.width * opened.height) <= limits.MAX_IMAGE_PIXELS:
                        _check_total(num_pixels := num_pixels + size, limits.MAX_PROMPT_PIXELS, "pixels")
                pictures.append(upright_rgb(image))
        return pictures

    @contextlib.contextmanager
    def _blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            raise image_error(f"{error} (The image at index {index}.)") if len(self.images) > 1 else error from None


def chat_prompt(
    messages: object, options: ChatOptions, templates: Templates, tokenizer: Tokenizer, config: EngineConfig
) -> ChatPrompt:
    images: list[object] = []

    def take(kind: str, image: object) -> None:
        if config.vision is None:
            raise image_error(f"Content of type {kind!r} is not supported: {config.why_blind}.")
        if image is None:
            raise image_error(f"A part of type {kind!r} holds no image. Give it a URL.")
        if len(images) == config.vision.max_images:
            raise image_error(
                f"At most {len(images)} image(s) may be provided in one prompt. "
                "Send fewer, or raise limit_mm_per_prompt (--limit-mm-per-prompt)."
            )
        images.append(image)

    return ChatPrompt(render_chat(messages, options, templates, tokenizer, take), images, config.args)


def _check_total(total: float, limit: float, unit: str) -> None:
    if total > limit:
        raise image_error(f"The prompt's images are over the limit of {limit:,.0f} {unit}. Send fewer or smaller ones.")
