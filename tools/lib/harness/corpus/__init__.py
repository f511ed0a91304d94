# SPDX-License-Identifier: MIT
"""Debian's programs and random ones, natively and boxed, for tools/corpus."""
