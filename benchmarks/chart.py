"""Draws the README's chart of speed against the peers, from the saved results of gpu.py and cpu.py."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import NamedTuple

import gpu_rows as gpu
from gpu_results import Results, ratio

HERE = Path(__file__).parent
GPU_ROWS = [
    ("Llama-3-8B, one request", gpu.LLAMA, gpu.DECODE.figures[0]),
    ("Llama-3-8B, 256 requests", gpu.LLAMA, gpu.MANY.figures[0]),
    ("Llama-3-8B, prefill of 8,000 tokens", gpu.LLAMA, gpu.LONG_PROMPT.figures[0]),
    ("Llama-3-8B, 256 requests on one prefix", gpu.LLAMA, gpu.SHARED_PREFIX.figures[0]),
    ("Llama-3-8B in 4 bits, one request", gpu.LLAMA_INT4, gpu.DECODE.figures[0]),
    ("Qwen3-0.6B, one request", gpu.QWEN, gpu.DECODE.figures[0]),
    ("Qwen3-0.6B, 256 requests", gpu.QWEN, gpu.MANY.figures[0]),
    ("Qwen3-0.6B, 8 long conversations", gpu.QWEN, gpu.CONVERSATIONS.figures[1]),
    ("Qwen3-30B-A3B, one request", gpu.QWEN_EXPERTS, gpu.DECODE.figures[0]),
    ("Qwen3-30B-A3B, 256 requests", gpu.QWEN_EXPERTS, gpu.MANY.figures[0]),
    ("Qwen3.5, 9B, one request", gpu.QWEN_HYBRID, gpu.DECODE.figures[0]),
    ("Qwen3.5, 9B, 256 requests", gpu.QWEN_HYBRID, gpu.MANY.figures[0]),
    ("Gemma 4, 5B, one request", gpu.GEMMA, gpu.DECODE.figures[0]),
    ("Llama-3-8B, warm start", gpu.LLAMA, gpu.WARM_START.figures[0]),
]
CPU_ROWS = [
    ("SmolLM2-135M, prefill", "single", "prefill_tok_s"),
    ("SmolLM2-135M, decode", "single", "decode_tok_s"),
    ("SmolLM2-135M, 64 requests", "batch", "batch_tok_s"),
    ("Llama-3.2-1B, prefill", "1b", "prefill_tok_s"),
    ("Llama-3.2-1B, decode", "1b", "decode_tok_s"),
]
CPU_PEERS = ("llama.cpp", "vllm")

# An image cannot tell GitHub's theme, so each colour stands out from both white and near black.
INK, FASTER, SLOWER = "#747c86", "#2f81f7", "#c9781a"
WIDTH, LEFT, ROW_HEIGHT, BAR_HEIGHT = 760, 290, 24, 15
UNIT, MAX_RATIO = 130, 3.1  # the length of a ratio of one; a bar beyond the other is drawn broken
TIMES = "\N{MULTIPLICATION SIGN}"


class Bar(NamedTuple):
    label: str
    speed: float  # ours over the peer's


def gpu_bars(path):
    results = Results(path)
    for label, model, figure in GPU_ROWS:
        if quotient := ratio(results.find(model, figure), results.find(model, figure, "vllm")):
            yield Bar(label, 1 / quotient if figure.unit == "s" else quotient)


def cpu_bars(path):
    """Each is against the best peer. The lines that are not JSON, which are cpu.py's table, are skipped."""
    rows = defaultdict(dict)
    for line in path.read_text().splitlines() if path.exists() else []:
        if line.startswith("{"):
            record = json.loads(line)
            rows[record["row"]][record["engine"]] = record
    for label, row, figure in CPU_ROWS:
        rates = {engine: statistics.median(runs[figure]) for engine, runs in rows[row].items() if figure in runs}
        peers = [rate for engine, rate in rates.items() if engine.startswith(CPU_PEERS)]
        if peers and "tokenmill" in rates:
            yield Bar(label, rates["tokenmill"] / max(peers))


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def bar_shapes(bar, top):
    length, baseline = UNIT * min(bar.speed, MAX_RATIO), top + BAR_HEIGHT - 3
    pieces = [(0, length)] if bar.speed <= MAX_RATIO else [(0, length - 28), (length - 23, 9), (length - 9, 9)]
    colour = FASTER if bar.speed >= 1 else SLOWER
    yield text(LEFT - 10, baseline, bar.label, 'text-anchor="end"')
    for start, width in pieces:
        yield f'<rect x="{LEFT + start:.0f}" y="{top}" width="{width:.0f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    number = f"{bar.speed:.{1 if bar.speed > MAX_RATIO else 2}f}{TIMES}"
    yield text(LEFT + max(length, UNIT) + 8, baseline, number, f'font-weight="600" fill="{colour}"')


def draw(groups):
    """`groups` holds the bars of each machine and its peer."""
    shapes, top = [], 0
    for (machine, peer), bars in groups.items():
        shapes.append(text(LEFT - 10, top + 18, machine, 'text-anchor="end" font-weight="600" font-size="15"'))
        shapes.append(text(LEFT + UNIT, top + 18, f"{peer} = 1{TIMES}", 'text-anchor="middle"'))
        for index, bar in enumerate(bars):
            shapes += bar_shapes(bar, top + 32 + index * ROW_HEIGHT)
        height = len(bars) * ROW_HEIGHT + 4
        shapes.append(f'<path d="M{LEFT + UNIT} {top + 25}v{height}" stroke="{INK}" stroke-width="1.5"/>')
        top += height + 40
    font = 'font-family="system-ui, Segoe UI, Helvetica, Arial, sans-serif" font-size="13"'
    size = f'width="{WIDTH}" height="{top}" viewBox="0 0 {WIDTH} {top}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font} fill="{INK}">'
    return "\n".join([opening, "<title>Tokenmill's speed, as a multiple of its peer's</title>", *shapes, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=Path, default=HERE / "results/h100.json")
    parser.add_argument("--cpu", type=Path, default=HERE / "results/cpu.jsonl")
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs/images/speed.svg")
    args = parser.parse_args()
    groups = {
        ("Speed on an H100", "vLLM"): list(gpu_bars(args.gpu)),
        ("Speed on two CPU cores", "best of llama.cpp and vLLM"): list(cpu_bars(args.cpu)),
    }
    if not any(groups.values()):
        sys.exit(f"Neither {args.gpu} nor {args.cpu} holds a row with a peer; run gpu.py or cpu.py first.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(draw({title: bars for title, bars in groups.items() if bars}))
    print(f"{args.out}: {sum(map(len, groups.values()))} of {len(GPU_ROWS) + len(CPU_ROWS)} rows")


if __name__ == "__main__":
    main()
