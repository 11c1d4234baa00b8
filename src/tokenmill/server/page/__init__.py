"""The chat page: plain files, which refer to each other and to the API by relative addresses."""

from functools import cache
from importlib import resources

from starlette.responses import Response

_SCRIPTS = ("chat", "api", "pictures", "settings", "transcript")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
PATHS = tuple(_FILES)

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # the browser then refuses to read any string as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old files with new
}


def file_response(path: str) -> Response:
    """`path` is one of PATHS."""
    name, media_type = _FILES[path]
    return Response(_read(name), media_type=media_type, headers=_HEADERS)


@cache
def _read(name: str) -> bytes:
    return resources.files(__name__).joinpath(name).read_bytes()
