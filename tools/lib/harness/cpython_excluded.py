# SPDX-License-Identifier: MIT
"""The cases of CPython's tests that may differ under `privbox confine`."""

# What docs/domain.md says that a confined program cannot do, and patterns of the cases that do it.
CONFINED: dict[str, list[str]] = {}
