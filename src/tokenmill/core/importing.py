"""The first import of torch, which is where a broken installation shows."""

from importlib import import_module

from tokenmill.checks import one_line
from tokenmill.errors import DeviceError


def import_torch() -> None:
    try:
        import_module("torch")
    except (ImportError, OSError) as error:
        cause = one_line(error)
        raise DeviceError(f"torch cannot be imported ({cause}); `tokenmill doctor` has the remedy.") from error
