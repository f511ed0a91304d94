# SPDX-License-Identifier: MIT
"""CPython's own tests, for tools/cpython."""
