"""Reading the JSON files of a model."""

import json
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}); restore the file or its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}); mend it and save it as UTF-8, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object; mend it or download it again.")
    return content
