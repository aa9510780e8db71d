"""Runs `nibble bench` on shrunken workloads. No time is judged."""

import json

import pytest

from onnxruntime_ep_nibble.bench import figures, table, timing, workloads
from tests.models import tiny

from .command import assert_refused, nibble, output

GROUPS = ("main", "w4a8", "extra")


def bench(target, folder, *arguments):
    done = nibble("bench", "--device", target.kind, "--tiny", "--save", "rows.jsonl", *arguments, cwd=folder)
    return done, figures.load([folder / "rows.jsonl"])


@pytest.mark.targets("cpu-ep", "cuda-ep", "cuda-custom_op", "mock-ep", "xpu-ep", "emulator-ep")
def test_every_cell_gets_a_figure(target, tmp_path):
    peers = ["nibble"] if target.route == "ep" else ["nibble-custom-op"]
    peers += [] if target.on_gpu else ["nibble-custom-op", "ort"]
    done, rows = bench(target, tmp_path, *(f"--peer={peer}" for peer in peers), *(f"--group={g}" for g in GROUPS))
    assert done.returncode == 0, done.stderr
    chosen = workloads.select(workloads.of_groups(target.kind, GROUPS), "", (), tiny=True)
    ours = [peer for peer in peers if peer != "ort"]
    expected = [(each.name, peer + "-w4a8" * each.w4a8, count) for each in chosen for peer in ours for count in (1, 16)]
    assert [(row["case"], row["peer"], row["rows"]) for row in rows if row.get("variants")] == expected, rows
    assert all(each.label in done.stdout for each in chosen) and ("ORT" in done.stdout) == ("ort" in peers), done.stdout
    assert (tmp_path / "nibble-bench.png").read_bytes().startswith(b"\x89PNG"), "no plot"


@pytest.mark.targets("cpu-ep")
def test_a_failure_spares_the_other_figures(target, tmp_path):
    done, rows = bench(target, tmp_path, "--variant=fastest", "--only=granite.*f32$", "--peer=nibble", "--peer=ort")
    assert_refused(done, "1 of Nibble's runs failed")
    assert "fastest" in done.stderr and [row["peer"] for row in rows] == ["ort-cpu", "ort-cpu"], done.stderr


def cells(done):
    """The body of the table."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output(done).splitlines()[2:]]


def test_a_whole_model_is_timed_at_both_levels(exported):
    body = cells(nibble("bench-model", exported, "--prompt-tokens=5", "--new-tokens=2", "--turns=1"))
    titles = ["Decode, tokens/s", "Prefill, tokens/s", "Peak memory, MiB", "Less the KV cache, over the weights"]
    assert [row[:2] for row in body] == [[title, level] for level in "04" for title in titles]
    assert all(float(figure) > 0 for row in body for figure in row[2:4]), body
    assert_refused(nibble("bench-model", exported / "model.onnx"), "needs an exported folder")


def test_a_model_is_timed_beside_llama_bench(exported, tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text("""#!/bin/sh
case "$*" in
  *' -d '*) echo '{"n_prompt": 0, "n_depth": 8, "samples_ts": [3, 5]}' ;;
  *) echo '{"n_prompt": 8, "n_depth": 0, "samples_ts": [7]}' ;;
esac
""")
    program.chmod(0o755)
    flags = (exported, program, f"--llama-bench={program}", "--context=8", "--turns=1")
    decode, prefill, memory = map(json.loads, output(nibble("bench-llama", *flags)).splitlines())
    assert (decode["llama.cpp"], prefill["llama.cpp"]) == (5, 7) and min(decode["nibble"], prefill["nibble"]) > 0
    assert 0 < decode["bytes_per_token"] < memory["weight_bytes"] + memory["cache_bytes"] < memory["peak_bytes"]
    program.write_text("#!/bin/sh\necho no such model >&2; exit 1")
    assert_refused(nibble("bench-llama", *flags), "failed: no such model")


def test_growth_counts_the_memory_of_a_run():
    (row,) = cells(nibble("bench-growth", "--tiny", "--only=dense.*f32$", "--tokens=2000"))
    output_mib = 20_000 * 64 * 4 / 2**20
    assert row[0].startswith("tiny dense") and float(row[5]) >= 0.9 * output_mib, row


def test_cpu_time_leaves_out_waiting_and_needs_one_core(monkeypatch):
    monkeypatch.setenv("NIBBLE_BENCH_CPU_TIME", "1")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    monkeypatch.setattr("time.process_time", iter([1.0, 3.0]).__next__)
    assert timing.wall_microseconds(list) == 2e6
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    with pytest.raises(ValueError, match="single core"):
        timing.wall_microseconds(list)


def figure(peer, microseconds):
    return {"case": "layer", "rows": 4, "peer": peer, "us": microseconds, "bytes": 2e6, "ops": 3e8}


def test_a_column_is_the_fastest_of_its_peers_latest_figures():
    rates = {"memory_tb_s": 1, "float_tflops": 100, "int8_tops": 200}
    times = [("nibble", 1), ("ort-cuda", 30), ("ort-cuda-sm80-packed", 20), ("nibble", 10), ("nibble-w4a8", 5)]
    lines = figures.lines([rates, *(figure(*time) for time in times)])
    assert lines == [
        figures.Line("layer", 4, 3.0, {"Nibble": 10, "ORT": 20}),
        figures.Line("layer w4a8", 4, 2.0, {"Nibble": 5}),
    ]
    shown = table.render(lines, rates)
    assert "Nibble is 2.00x as fast as ORT" in shown and "1,000 GB/s, 100,000 GFLOPS, 200,000 int8 GOPS" in shown


def test_saved_files_make_one_table_and_plot(tmp_path):
    (tmp_path / "ours").write_text(json.dumps(figure("nibble", 10)) + "\r\n", "utf-8-sig")
    (tmp_path / "theirs").write_text(json.dumps(figure("humming", 15)))
    done = nibble("bench", "--load", "ours", "--load", "theirs", "--plot", "plot.svg", cwd=tmp_path)
    assert "Nibble is 1.50x as fast as Humming" in done.stdout and "Humming" in (tmp_path / "plot.svg").read_text()
    (tmp_path / "theirs").write_text('{"case": "lay')
    assert_refused(nibble("bench", "--load", "theirs", cwd=tmp_path), "line 1 of theirs")


def test_gpu_workloads_overflow_the_cache():
    for workload in workloads.WORKLOADS["cuda"] + workloads.WORKLOADS["xpu"]:
        assert workload.layers * workload.weight_bytes(1) >= 150 << 20, workload.label


def test_a_model_is_timed_in_the_shapes_of_its_nodes(exported, tmp_path):
    flags = ("--device=cpu", "--peer=nibble", "--peer=ort", "--peer=floor", "--tokens=2", "--save=rows.jsonl")
    shown = output(nibble("bench", exported, *flags, cwd=tmp_path))
    lines = figures.lines(figures.load([tmp_path / "rows.jsonl"]))
    assert any(f"of {tiny.EXPERTS} experts {tiny.HIDDEN}x{tiny.WIDTH}" in line.workload for line in lines)
    assert any(f"dense n{tiny.VOCAB} k{tiny.HIDDEN}" in line.workload for line in lines)
    assert all(line.floor and line.times.keys() == {"Nibble", "ORT"} and line.workload in shown for line in lines)
