"""Draw docs/speedup.svg: kernary's speedup over the fastest peer, for each speed target.

Each folder of benches/measured holds the files of one run, and both sides of a target come from the same folder.
"""

import argparse
import math
import re
import shutil
import sys
from collections.abc import Iterator
from html import escape
from json import loads
from pathlib import Path
from statistics import geometric_mean
from textwrap import wrap

from targets import TARGETS, load, ratios

BENCHES = Path(__file__).resolve().parent
MEASURED, CHART = BENCHES / "measured", BENCHES.parent / "docs/speedup.svg"
WHOLE_JOBS = ("step", "generate")
SPEED_TARGETS = sorted(
    (target for target in TARGETS if target.figure == "us"), key=lambda target: not target.name.startswith(WHOLE_JOBS)
)
SPELLINGS = {"lamb": "LAMB", "adamw": "AdamW", "fp6": "FP6", "fp8": "FP8", "swiglu": "SwiGLU"}
PREFIXES = {"held: ": "", "cute: experts": "experts, against SonicMoE", "cute: ": "against QuACK: "}
PREFIXES |= {"fp6: no wgmma,": "MXFP6, no wgmma,", "fp6: ": "MXFP6, drawn, "}

WIDTH, MARGIN, TOP, ROW = 800, 20, 96, 26
PLOT_LEFT, PLOT_RIGHT, MEAN_RIGHT = 240, 620, 700
TICKS = (0.25, 0.5, 0.8, 1, 1.5, 2, 3, 5)
# The chart has a background of its own, since a page's theme need not be the system's.
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.page { fill: #ffffff; stroke: #d0d7de } .grid { stroke: #e4e8ec } .level { stroke: #59636e }
.title { font-size: 16px } .title, .mean { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.ahead { fill: #0550ae } .behind { fill: #c2410c } .bar { opacity: 0.3 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9ea7b3 }
  .page { fill: #0d1117; stroke: #3d444d } .grid { stroke: #262c36 } .level { stroke: #9ea7b3 }
  .ahead { fill: #79c0ff } .behind { fill: #ffa657 }
}
"""

Speedups = dict[str, list[float]]


def measure(runs: list[list[Path]]) -> Speedups:
    """Each shape's ratio, for the targets that one of the runs holds in full."""
    timed = [load(files) for files in runs]
    speedups: Speedups = {}
    for target in SPEED_TARGETS:
        for found in (sorted(ratios(target, run).values()) for run in timed):
            if len(found) >= target.shapes and speedups.setdefault(target.name, found) is not found:
                sys.exit(f"two runs measure {target.name}; keep one")
    return speedups


def label(name: str) -> str:
    for prefix, words in PREFIXES.items():
        name = name.replace(prefix, words)
    name = re.sub(r"\w+", lambda word: SPELLINGS.get(word[0], word[0]), name)
    return name[0].upper() + name[1:]


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def side(ratio: float) -> str:
    return "ahead" if ratio >= 1 else "behind"


def figure(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def plot(speedups: Speedups) -> Iterator[str]:
    worst = min(shapes[0] for shapes in speedups.values())
    least = max((tick for tick in TICKS if tick < min(worst, 1)), default=worst)

    def place(ratio: float) -> float:
        share = math.log(min(ratio, TICKS[-1]) / least) / math.log(TICKS[-1] / least)
        return PLOT_LEFT + share * (PLOT_RIGHT - PLOT_LEFT)

    for tick in (tick for tick in TICKS if tick >= least):
        style = "level" if tick == 1 else "grid"
        yield f'<path d="M{place(tick):.1f} {TOP}v{ROW * len(speedups)}" class="{style}"/>'
        yield text(place(tick), TOP - 8, f"{tick:g}x", "note", "middle")
    yield text(MEAN_RIGHT, TOP - 8, "Mean", "note", "end")
    yield text(WIDTH - MARGIN, TOP - 8, "Worst", "note", "end")
    for row, (name, shapes) in enumerate(speedups.items()):
        y, mean = TOP + ROW * row + ROW // 2, geometric_mean(shapes)
        left, right = sorted((place(1), place(mean)))
        yield text(MARGIN, y + 4, label(name))
        yield f'<rect x="{left:.1f}" y="{y - 8}" width="{right - left:.1f}" height="16" class="bar {side(mean)}"/>'
        for ratio in shapes:
            if ratio > TICKS[-1]:
                yield f'<path d="M{PLOT_RIGHT} {y - 8}l12 8l-12 8z" class="ahead"/>'
            else:
                yield f'<circle cx="{place(ratio):.1f}" cy="{y}" r="3" class="{side(ratio)}"/>'
        yield text(MEAN_RIGHT, y + 4, figure(mean), "mean" if mean >= 1 else "mean behind", "end")
        yield text(WIDTH - MARGIN, y + 4, figure(shapes[0]), "" if shapes[0] >= 1 else "behind", "end")


def draw(runs: list[list[Path]]) -> str:
    devices = {loads(path.read_text())["device"] for files in runs for path in files}
    if not (speedups := measure(runs)):
        sys.exit("no run has both kernary's timings and its peers' for any target")
    title = f"Speedup over the fastest peer, on an {' or '.join(sorted(devices))}"
    key = "A dot is a shape, and a bar their geometric mean. Orange is slower than the peer. The scale is logarithmic."
    missing = [label(target.name) for target in SPEED_TARGETS if target.name not in speedups]
    notes = wrap(f"Not in the stored runs: {'; '.join(missing)}.", 115) if missing else []
    bottom = TOP + ROW * len(speedups)
    height = bottom + 18 * len(notes) + MARGIN
    lines = [
        "<!-- Generated by benches/chart.py from benches/measured. Do not edit. -->",
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6" class="page"/>',
        text(MARGIN, 32, title, "title"),
        text(MARGIN, 54, key, "note"),
        *plot(speedups),
        *(text(MARGIN, bottom + 22 + 18 * line, note, "note") for line, note in enumerate(notes)),
        "</svg>\n",
    ]
    return "\n".join(lines)


def replace_runs(files: list[Path]) -> None:
    contents = {path.name: path.read_bytes() for path in files}
    if len(contents) != len(files) or any(path.suffix != ".json" for path in files):
        sys.exit("the files must have different names that end in .json")
    draw([files])  # Files that give no chart must not cost the stored ones.
    shutil.rmtree(MEASURED, ignore_errors=True)
    (folder := MEASURED / "all").mkdir(parents=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing, and fail if the chart is stale")
    mode.add_argument("--replace", nargs="+", type=Path, metavar="FILE", help="first store this run, and no other")
    args = parser.parse_args()
    if args.replace:
        try:
            replace_runs(args.replace)
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"--replace needs the JSON of peers.py and of `kernary bench`: {type(error).__name__}: {error}")
    chart = draw([files for run in sorted(MEASURED.iterdir()) if (files := sorted(run.glob("*.json")))])
    if not args.check:
        CHART.write_text(chart, encoding="utf-8", newline="\n")
    elif not CHART.is_file() or CHART.read_text(encoding="utf-8") != chart:
        sys.exit("docs/speedup.svg is stale; run `python benches/chart.py`")


if __name__ == "__main__":
    main()
