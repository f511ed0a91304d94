# SPDX-License-Identifier: MIT
"""Runs the benchmarks for tools/bench, and reports their figures."""
