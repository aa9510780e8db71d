"""Runs `nibble bench --serving` and `--soak` on tiny models. No time is judged."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from onnxruntime_ep_nibble.bench import clients, server, serving
from onnxruntime_ep_nibble.cli import main

from .command import ROOT, nibble, output


@contextmanager
def stand_in(body):
    """A server with one answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer((server.HOST, 0), Handler) as listening:
        Thread(target=listening.serve_forever, args=[0.01]).start()
        try:
            yield listening.server_port
        finally:
            listening.shutdown()


def test_every_part_gets_a_row(tmp_path):
    saved, plot = tmp_path / "rows.jsonl", tmp_path / "plot.svg"
    table = output(nibble("bench", "--serving", "--tiny", "--device=cpu", f"--save={saved}", f"--plot={plot}"))
    rows = list(map(json.loads, saved.read_text().splitlines()))
    sizes = [(row["step"], row["clients"], row["prompt_tokens"]) for row in rows]
    assert sizes == [("stream", 1, 8), ("generate", 4, 8), ("generate", 1, 64), ("http", 1, 8), ("http", 4, 8)]
    assert all(row["tokens_per_s"] > 0 and row["cached_tokens"] == 0 for row in rows), rows
    assert all(0 < row["first_p50_ms"] <= row["first_p99_ms"] for row in rows if row["step"] != "generate"), rows
    assert len(table.splitlines()) == 2 + len(rows) and "Nibble, 99th percentile" in plot.read_text()


def test_saved_rows_are_shown(tmp_path, capsys):
    saved, plot = ROOT / "docs/figures/h100-serving-llama.jsonl", tmp_path / "plot.svg"
    assert main(["bench", "--serving", f"--load={saved}", f"--load={saved}", f"--plot={plot}"]) == 0
    assert capsys.readouterr().out.count("llama.cpp") == len(saved.read_text().splitlines())
    assert "llama.cpp, median" in plot.read_text()


def test_the_figures_of_known_times():
    timings = [clients.Timing(10, [11, 11.25, 11.5], 0), clients.Timing(10, [13, 13.25, 14], 5)]
    row = serving._timed_row("http", 2, serving.Load(7, 3, [2]), timings)
    assert (row["tokens_per_s"], row["cached_tokens"]) == (6 / 4, 5)
    assert (row["first_p50_ms"], row["first_p99_ms"]) == (2000, 2980)
    assert (row["between_p50_ms"], row["between_p99_ms"]) == (250, 735)


@pytest.mark.parametrize("claimed", [3, 4])
def test_tokens_with_no_text_count_and_the_usage_must_agree(claimed):
    usage = {"completion_tokens": claimed, "prompt_tokens_details": {"cached_tokens": 0}}
    events = [*[json.dumps({"choices": [{"text": ""}]})] * 3, json.dumps({"choices": [], "usage": usage}), "[DONE]"]
    body = "".join(f"data: {event}\n\n" for event in events).encode()
    with stand_in(body) as port, ThreadPoolExecutor(2) as pool:
        if claimed == 3:
            timings = clients.run_clients(pool, 2, port, [[b"{}", b"{}"]] * 3)
            assert [len(timing.arrivals) for timing in timings] == [3] * 6
        else:
            with pytest.raises(RuntimeError, match="4 tokens came in 3 events"):
                clients.run_clients(pool, 1, port, [[b"{}"]])


def test_a_short_soak_finds_no_fault(exported):
    flags = ["--device=cpu", "--requests=300", "--clients=30", "--cache-tokens=1024"]
    rows = list(map(json.loads, output(nibble("bench", "--soak", exported, *flags)).splitlines()))
    assert [sum(row[kind] for row in rows) for kind in ("sound", "cancelled", "malformed")] == [200, 50, 50]
    assert not any(row["faults"] or row["blocks_used"] for row in rows) and rows[-1]["cached_tokens"] > 0, rows


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--clients=4"], 2, "'--clients' needs --serving or --soak"),
        (["--serving", "--soak"], 2, "'--soak' does not go with --serving"),
        (["--soak", "--save=x"], 2, "'--save' does not go with --soak"),
        (["--soak", "--clients=1", "--clients=2"], 2, "one number of --clients"),
        (["--serving", "--tiny", "--prompt-tokens=600"], 1, "do not fit the model's context of 512"),
        (["--serving", "--tiny", "--part=http", "--option=speed=11"], 1, "the server did not start"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, status, cause):
    assert main(["bench", *flags]) == status
    assert cause in capsys.readouterr().err.splitlines()[-1]
