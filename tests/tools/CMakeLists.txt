# SPDX-License-Identifier: MIT
privbox_python_files(tools)
