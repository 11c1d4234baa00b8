"""What nvidia-smi says of the cards. It needs no torch, and sees those that CUDA_VISIBLE_DEVICES hides."""

import re
import shutil
import subprocess
from typing import NamedTuple

from tokenmill.checks import one_line

SECONDS = 20


class Driver(NamedTuple):
    cards: tuple[str, ...] = ()
    version: str = ""
    cuda: str = ""  # the newest that it runs, if it says
    fault: str = ""  # why nvidia-smi is there and gives no answer


def ask_driver() -> Driver:
    if (program := shutil.which("nvidia-smi")) is None:
        return Driver()
    try:
        rows = _output(program, "--query-gpu=driver_version,name", "--format=csv,noheader").splitlines()
        cuda = re.search(r"CUDA Version *: *(\d+\.\d+)", _output(program))
    except subprocess.CalledProcessError as error:
        return Driver(fault=one_line(error.output) or f"exit code {error.returncode}")
    except subprocess.TimeoutExpired:
        return Driver(fault=f"no answer within {SECONDS:g} s")
    except OSError as error:
        return Driver(fault=one_line(error))
    pairs = [row.split(", ", 1) for row in rows if ", " in row]
    return Driver(tuple(name for _, name in pairs), pairs[0][0] if pairs else "", cuda[1] if cuda else "")


def _output(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace", timeout=SECONDS)
