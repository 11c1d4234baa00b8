"""One set of operations (`interface`), implemented for each kind of device."""
