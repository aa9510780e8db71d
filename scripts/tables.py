"""Rewrites the docs' tables of speeds from the saved rows in docs/figures. Run it with `make tables`."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import offload_tables
from nibble_models.recipes import DEFAULT_RECIPE, RECIPES
from onnxruntime_ep_nibble.bench import figures, serving_figures
from onnxruntime_ep_nibble.bench.figures import Line, Row
from onnxruntime_ep_nibble.bench.table import markdown

ROOT = Path(__file__).resolve().parents[1]
MARKED_TABLE = re.compile(r"(<!-- table: (\S+) -->\n)(?:\|.*\n)*")
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if MARKED_TABLE.search(page.read_text("utf-8"))
]

MOE = r"^(?!dense)\S+ b\d+$"
DENSE = r"^dense .* b\d+$"
LEVEL_4 = r"^dense .* w4a8$"
OURS = {"Nibble": "Provider", "Nibble custom op": "Custom op"}
# By the name of each file that `nibble bench-llama` wrote.
BESIDE_LLAMA = {
    "zen4-granite": "Granite 1B's shape, 2 Zen 4 cores",
    "xeon-granite": "Granite 1B's shape, 16 Xeon cores",
    "xeon-gpt-oss": "gpt-oss-20b's shape, 16 Xeon cores",
}

FAMILIES = {
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "gemma-4-26b-a4b": "Gemma 4 26B-A4B",
    "nemotron-3-nano": "Nemotron 3 Nano",
    "glm-4.7-flash": "GLM-4.7-Flash",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
}
EVERY_RECIPE = {"granite-1b": "Granite 1B", "gpt-oss-20b": "gpt-oss-20b", "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B"}
STEPS = [("decode", 512), ("decode", 32_000), ("prefill", 2048), ("prefill", 32_000)]


def saved(*names: str) -> list[Row]:
    return figures.load([ROOT / f"docs/figures/{name}.jsonl" for name in names])


def h100(only: str) -> list[Line]:
    return figures.lines(saved("h100-peers", "h100"), only)


def number(value: float | None, decimals: int = 1) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"


def layers(lines: Sequence[Line], columns: Mapping[str, str], decimals: int = 1) -> str:
    def cells(line: Line) -> list[str]:
        times = [line.floor, *map(line.times.get, columns)]
        return [line.workload, number(line.tokens, 0), *(number(time, decimals) for time in times)]

    return markdown(["Layer", "Tokens", "Floor", *columns.values()], [cells(line) for line in lines])


def h100_moe() -> str:
    lines = h100(MOE)
    for line, forced in zip(lines, figures.lines(saved("h100-sm80")), strict=True):
        line.times["sm_80"] = forced.times["Nibble"]
    return layers(lines, OURS | {"ORT": "ORT", "Humming": "Humming", "sm_80": "sm_80 kernels"})


def h100_level_4() -> str:
    kernels = {(row["case"], row["rows"]): row["variants"] for row in saved("h100") if row.get("peer") == "nibble-w4a8"}

    def cells(line: Line) -> list[str]:
        key = line.workload.removesuffix(" w4a8"), line.tokens
        times = [line.floor, *map(line.times.get, OURS), line.times["Humming"]]
        return [key[0], number(line.tokens, 0), f"`{', '.join(kernels[key])}`", *map(number, times)]

    header = ["Layer", "Tokens", "Planner's kernel", "Floor", *OURS.values(), "Humming's W4A8"]
    return markdown(header, [cells(line) for line in h100(LEVEL_4)])


def by_tokens(lines: Sequence[Line], decimals: int = 1) -> str:
    """A column for each token count."""
    counts = sorted({line.tokens for line in lines})
    times: dict[str, dict[int, float]] = {}
    for line in lines:
        for peer, time in sorted(line.times.items()):
            title = line.workload if peer == "Nibble" else f"{line.workload}, on {peer}"
            times.setdefault(title, {})[line.tokens] = time
    body = [[title, *(number(found.get(count), decimals) for count in counts)] for title, found in times.items()]
    return markdown(["Layer, by tokens", *(number(count, 0) for count in counts)], body)


def lead(lines: Sequence[Line], ours: str, peer: str) -> str:
    ratios = [line.times[peer] / line.times[ours] for line in lines if {ours, peer} <= line.times.keys()]
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def leads() -> str:
    groups = [
        ("MoE, H100, provider", h100(MOE), "Nibble"),
        ("MoE, H100, custom op", h100(MOE), "Nibble custom op"),
        ("Dense, H100, provider", h100(DENSE), "Nibble"),
        ("Dense, H100, custom op", h100(DENSE), "Nibble custom op"),
        ("Both, 2 Zen 5 cores", figures.lines(saved("zen5")), "Nibble"),
    ]
    body = [[title, lead(lines, ours, "ORT"), lead(lines, ours, "Humming")] for title, lines, ours in groups]
    return markdown(["4-bit layers: times as fast, on average (at worst)", "As ORT 1.32", "As Humming"], body)


def whole_models(name: str, recipe: str | None = None) -> dict[tuple[str, str, int], Row]:
    """By model, step and context. A recipe goes by the label of its `Choice`."""
    rows = (row for row in saved(name) if "step" in row and row.get("recipe") == recipe)
    return {(row["model"], row["step"], row["context"]): row for row in rows}


def h100_decoder() -> str:
    columns = [whole_models("h100-recipes", DEFAULT_RECIPE), whole_models("h100-recipes", "4-bit")]
    columns.append(whole_models("h100-decoder"))

    def cells(step: str, context: int) -> list[str]:
        default, ours, theirs = (rows["gpt-oss-20b", step, context]["tokens_per_s"] for rows in columns)
        title = f"Decode at {context:,}" if step == "decode" else f"Prefill of {context:,}"
        return [title, *(number(speed, 0) for speed in (default, ours, theirs)), number(ours / theirs)]

    header = ["Tokens per second", "Default recipe", "`--bits 4`", "llama.cpp", "Times as fast, at 4 bits"]
    return markdown(header, [cells(*step) for step in STEPS])


def families(name: str, recipe: str | None = None) -> str:
    rows = whole_models(name, recipe)

    def cell(row: Row | None) -> str:
        return f"{row['tokens_per_s']:,.0f} ({row['floor_tokens_per_s']:,.0f})" if row else ""

    body = [[title, *(cell(rows.get((model, *step))) for step in STEPS)] for model, title in FAMILIES.items()]
    return markdown(
        ["Tokens per second (at the floor)", "Decode at 512", "At 32,000", "Prefill of 2,048", "Of 32,000"], body
    )


def h100_recipes() -> str:
    def cells(recipe: str) -> Iterator[str]:
        rows = whole_models("h100-recipes", recipe)
        for model in EVERY_RECIPE:
            yield " / ".join(number(rows[model, *step]["tokens_per_s"], 0) for step in STEPS[::2])

    titles = {"4-bit": "`--bits 4`"} | {name: f"`{name}`" for name in RECIPES}
    header = ["Tokens per second: decode at 512 / prefill of 2,048", *EVERY_RECIPE.values()]
    return markdown(header, [[title, *cells(recipe)] for recipe, title in titles.items()])


def h100_serving(model: str) -> str:
    names = sorted(path.stem for path in ROOT.glob("docs/figures/h100-serving*.jsonl"))
    return serving_figures.render([row for row in serving_figures.latest(saved(*names)) if row["model"] == model])


def h100_serving_short() -> str:
    rows = [row for row in saved("h100-serving", "h100-serving-llama") if row["step"] in ("http", "batched-bench")]
    speeds = {(row["model"], row["peer"], row["clients"]): number(row["tokens_per_s"], 0) for row in rows}
    counts = (1, 16, 64, 256)
    body = [
        [title, *(f"{speeds[model, 'nibble', count]} / {speeds[model, 'llama.cpp', count]}" for count in counts)]
        for model, title in (("gpt-oss-20b", "gpt-oss-20b"), ("qwen3.5-35b-a3b", "Qwen3.5-35B-A3B"))
    ]
    return markdown(["Output tokens per second: Nibble / llama.cpp", "1 request", *map(str, counts[1:])], body)


def llama_table(header: Sequence[str], cells: Callable[[list[Row]], Iterator[str]]) -> str:
    return markdown(header, [[title, *cells(saved(name))] for name, title in BESIDE_LLAMA.items()])


def llama_speeds(rows: list[Row]) -> Iterator[str]:
    for row in (row for row in rows if "llama.cpp" in row):
        ours, theirs = row["nibble"], row["llama.cpp"]
        yield f"{ours:,.0f} / {theirs:,.0f} = {ours / theirs:.1f}"


def llama_costs(rows: list[Row]) -> Iterator[str]:
    decodes = [row for row in rows if row["step"] == "decode"]
    yield number(decodes[0]["bytes_per_second"] / 1e9, 0)
    yield from (f"{row['nibble'] * row['bytes_per_token'] / row['bytes_per_second']:.0%}" for row in decodes)
    short, long = (row["seconds"] for row in rows if row["step"] == "growth")
    yield number(long / short)
    memory = next((row for row in rows if row["step"] == "memory"), None)
    yield number((memory["peak_bytes"] - memory["cache_bytes"]) / memory["weight_bytes"], 2) if memory else ""


TABLES: dict[str, Callable[[], str]] = {
    "leads": leads,
    "h100-moe": h100_moe,
    "h100-dense": lambda: layers(h100(DENSE), OURS | {"ORT": "ORT", "Humming": "Humming", "cuBLAS f16": "cuBLAS"}),
    "h100-level-4": h100_level_4,
    "h100-other-moe": lambda: by_tokens(figures.lines(saved("h100-formats"), "^(?!dense)")),
    "h100-other-dense": lambda: by_tokens(figures.lines(saved("h100-formats"), "^dense")),
    "h100-decoder": h100_decoder,
    "h100-families": partial(families, "h100-recipes", "4-bit"),
    "h100-families-default": partial(families, "h100-recipes", DEFAULT_RECIPE),
    "h100-recipes": h100_recipes,
    "h100-serving": h100_serving_short,
    "h100-serving-gpt-oss": partial(h100_serving, "gpt-oss-20b"),
    "h100-serving-qwen": partial(h100_serving, "qwen3.5-35b-a3b"),
    "cpu-serving": lambda: serving_figures.render(saved("cpu-serving")),
    "xeon-families": partial(families, "xeon-families"),
    "cpu-layers": lambda: layers(figures.lines(saved("zen5")), {"Nibble": "Nibble", "ORT": "ORT"}, decimals=0),
    "cpu-formats": lambda: by_tokens(figures.lines(saved("zen5-formats")), decimals=0),
    "llama-speeds": partial(
        llama_table,
        ["Tokens per second: Nibble / llama.cpp", "Decode at 512", "At 4,096", "Prefill of 512", "Of 4,096"],
        llama_speeds,
    ),
    "llama-costs": partial(
        llama_table, ["Nibble", "Bandwidth, GB/s", "Used at 512", "At 4,096", "Growth", "Memory"], llama_costs
    ),
    **{name: partial(table, saved("h100-offload")) for name, table in offload_tables.TABLES.items()},
    "offload-llama-busy": partial(offload_tables.beside_llama, saved("h100-offload-busy")),
    "offload-options": partial(offload_tables.options, saved("h100-offload-options")),
}


def with_current_tables(text: str) -> str:
    return MARKED_TABLE.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text("utf-8")), "utf-8")
