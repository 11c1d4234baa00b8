from tokenmill.api.remote import RemoteEngine
from tokenmill.config.server_options import ServerArgs


class Reporting:
    def __init__(self, args: ServerArgs) -> None:
        self._args = args

    def observe(self, engine: RemoteEngine, model_name: str) -> None: ...

    def close(self) -> None: ...
