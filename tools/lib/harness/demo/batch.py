# SPDX-License-Identifier: MIT
"""Serves a real client from a stock and a batching server on this kernel, and measures the gain."""

import argparse
from typing import Any

from drivers.batch import HEADLINE, Sides, compare, with_error
from harness.common import HarnessError, print_table, run_main, say
from harness.servers import SERVERS

from .box import describe_machine

REQUESTS = 100_000


def serve_real_client(name: str, requests: int) -> None:
    print(f"\n{name} on this kernel: {describe_machine()}")
    print(f"client: {SERVERS[name].client}", flush=True)
    with SERVERS[name](None) as stock:
        print(f"  stock served {stock.load(requests):,} requests", flush=True)
    with SERVERS[name]("auto") as ours:
        served = ours.load(requests)
        stats = ours.stop()
    if stats["batch"] == "off":
        raise HarnessError(f"our {name} ran no back end, so it batched nothing: {stats}")
    batched = f"{stats['batched_calls']:,} calls batched by the back end {stats['batch']}"
    print(f"  ours served {served:,} requests, with {batched}")
    print("no wrong or missing reply\n", flush=True)


def column(side: dict[str, Any], stock: dict[str, Any]) -> dict[str, str]:
    """From the ratios, which are paired slice by slice as a side's own medians are not."""
    is_measure = side is stock
    return {
        "requests per second of server CPU": f"{1e9 / stock['cpu_ns'] * side['gain']:,.0f}",
        "  over stock": "" if is_measure else with_error(side, "gain"),
        "p99, µs": f"{stock['p99_us'] * side['p99_ratio']:,.0f}",
        "  over stock's": "" if is_measure else with_error(side, "p99_ratio"),
    }


def verdict(name: str, ours: dict[str, Any]) -> str:
    change, error = ours["gain"] - 1, ours["gain_error"]
    size = f"{abs(change):.1%} ± {error:.1%} {'more' if change >= 0 else 'fewer'}"
    text = f"Our {name} serves {size} requests per second of CPU than stock (measured)."
    if abs(change) < 2 * error:
        text += "\nThat is within the noise. An idle machine gives a clearer figure."
    return text


def report(name: str, sides: Sides) -> None:
    columns = [column(sides[side], sides["stock"]) for side in ("stock", "again", "default")]
    print("\n50 connections, the servers taking turns every 50 ms (measured)")
    rows = [(row, *(cells[row] for cells in columns)) for row in columns[0]]
    print_table([("", "stock", "stock again", "ours"), *rows])
    print(f"\n{verdict(name, sides['default'])}\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SERVERS)
    options = parser.parse_args()
    serve_real_client(options.name, REQUESTS)
    # One run after another varies by more than the gain, so the figure comes from taking turns.
    say("    measuring, for about 15 s")
    results = compare([f"--servers={options.name}", "--sides=again,default"])
    report(options.name, results[options.name][HEADLINE])
    return 0


if __name__ == "__main__":
    run_main(main)
