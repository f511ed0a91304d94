# SPDX-License-Identifier: MIT
"""What tools/demo shows."""
