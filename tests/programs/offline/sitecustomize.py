"""While REFUSED_HOSTS_FILE is set, a program that reaches beyond loopback is stopped, and noted in that file."""

import os
import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", b"127.0.0.1", "localhost") and (notes := os.environ.get("REFUSED_HOSTS_FILE")):
        with open(notes, "a") as file:  # noqa: PTH123
            print(host, file=file)
        raise PermissionError(f"the test allows no connection to {host}")


sys.addaudithook(refuse_other_hosts)
