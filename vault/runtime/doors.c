/* SPDX-License-Identifier: MIT */
/* The ways between the kernel's code and the vault's. The translator takes these as it finds them.
 */
#include "layout.h"

#define FUNCTION(name, body) \
  ".globl " name "\n.type " name ", @function\n" name ":\n" body ".size " name ", . - " name "\n"

#define JUMP_TO(door) "  jmp " VAULT_VALUE_TEXT(door) "\n"

/* A return address is a slot, as a door wants it in r11. */
#define DOOR(name, door) FUNCTION(name, "  pop %r11\n" JUMP_TO(door))

/* clang-format off */
__asm__(
    ".text\n"
    DOOR("privbox_door_copy_in", PRIVBOX_VAULT_COPY_IN)
    DOOR("privbox_door_copy_out", PRIVBOX_VAULT_COPY_OUT)
    DOOR("privbox_door_service", PRIVBOX_VAULT_SERVICE)
    FUNCTION("privbox_vault_enter",
        /* A call through a null pointer comes here too, but not with an empty stack. */
        "  mov %esp, %r10d\n"
        "  and $" VAULT_VALUE_TEXT(PRIVBOX_VAULT_ROOM_SIZE) " - 1, %r10d\n"
        "  cmp $" VAULT_VALUE_TEXT(PRIVBOX_VAULT_ROOM_STACK) ", %r10d\n"
        "  jne 0f\n"
        "  sub $48, %rsp\n"
        "  mov %rdi, (%rsp)\n"
        "  mov %rsi, 8(%rsp)\n"
        "  mov %rdx, 16(%rsp)\n"
        "  mov %rcx, 24(%rsp)\n"
        "  mov %r8, 32(%rsp)\n"
        "  mov %r9, 40(%rsp)\n"
        "  mov %rsp, %rdi\n"
        "  mov %rax, %rsi\n"
        "  call privbox_vault_serve\n"
        JUMP_TO(PRIVBOX_VAULT_LEAVE)
        "0:ud2\n"));
/* clang-format on */
