# SPDX-License-Identifier: GPL-2.0
obj-y := base.o control.o entry.o gate.o load.o memory.o permission.o predictors.o proc.o
obj-y += reason.o run.o thread.o verifier/verify.o
obj-$(CONFIG_PRIVBOX_VAULT) += vault/ verifier/vault_verify.o
obj-$(CONFIG_PRIVBOX_DELEGATE) += domain/

# Entry code: it runs where the kernel believes that it is in user mode.
KCOV_INSTRUMENT_gate.o := n
KCOV_INSTRUMENT_run.o := n
