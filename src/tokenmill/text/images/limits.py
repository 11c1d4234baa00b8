"""What a prompt's images may cost to read. Each is above what a phone's camera or a long conversation needs."""

from tokenmill.errors import ValidationError

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 80_000_000  # just under the number at which Pillow warns
MAX_PROMPT_BYTES = 256 * 2**20  # of the files
MAX_PROMPT_PIXELS = 400_000_000  # each takes 4 bytes until the prompt is admitted
MAX_FETCH_SECONDS = 10.0  # for one URL, with its redirects
MAX_PROMPT_SECONDS = 60.0  # past which no further image is begun
MAX_REDIRECTS = 5


def image_error(message: str) -> ValidationError:
    return ValidationError(message, parameter="messages")


def check_bytes(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise image_error(f"The image is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Shrink it, or save it as JPEG.")
