"""The cards that users have, as the kernels see them."""

KIB = 1024
CARDS = {
    "t4": {"capability": 75, "multiprocessors": 40, "shared_bytes": 64 * KIB},
    "a100": {"capability": 80, "multiprocessors": 108, "shared_bytes": 163 * KIB},
    "l4": {"capability": 89, "multiprocessors": 58, "shared_bytes": 99 * KIB},
    "h100": {"capability": 90, "multiprocessors": 132, "shared_bytes": 227 * KIB},
    "rtx5090": {"capability": 120, "multiprocessors": 170, "shared_bytes": 99 * KIB},
}
# Their choice of kernels and tiles is forced on whatever card runs the tests.
OLDER_CARDS = {name: CARDS[name] for name in ("l4", "t4")}
