# SPDX-License-Identifier: MIT
"""The commands in a page of the manual."""

import re

from harness.common import ROOT


def commands(page, heading=None):
    """The page's `sh` blocks in order, or those between a heading and the next."""
    text = (ROOT / page).read_text()
    if heading:
        text = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", text, re.M | re.S)[1]
    return re.findall(r"^```sh\n(.*?)^```$", text, re.M | re.S)
