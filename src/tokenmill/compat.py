"""Names that scripts import from vLLM, and that the rest of Tokenmill has no use for."""

import uuid


def random_uuid() -> str:
    return uuid.uuid4().hex
