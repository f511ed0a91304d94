# SPDX-License-Identifier: MIT
"""The servers' own test suites, for tools/test."""
