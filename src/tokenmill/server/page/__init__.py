from starlette.responses import Response

PATHS = ("/",)


def file_response(path: str) -> Response:
    return Response(status_code=404)
