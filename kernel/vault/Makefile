# SPDX-License-Identifier: GPL-2.0
obj-y := control.o doors.o hide.o image.o memory.o service.o thread.o trap.o

# Entry code: it runs where the kernel believes that it is in user mode.
KCOV_INSTRUMENT_trap.o := n
