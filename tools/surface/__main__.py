"""Writes additions into the record, and refuses to write a break."""

import sys

from tools.surface import HEADER, RECORD, current, recorded
from tools.surface.promises import breaks

if __name__ == "__main__":
    lines = current()
    if found := breaks(recorded(), lines):
        sys.exit("\n".join([*found, "These would break users' code, so the record is unchanged."]))
    RECORD.write_text(HEADER + "".join(f"{line}\n" for line in lines), encoding="utf-8")
