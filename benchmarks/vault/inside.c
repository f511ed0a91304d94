/* SPDX-License-Identifier: MIT */
#include <errno.h>
#include <privbox/privcall.h>

#include "password.h"

char password[] = PASSWORD;

PRIVCALL_DEFINE(CHECK_PASSWORD, privbox_user_ptr, from) {
  char guess[PASSWORD_SIZE];
  return privbox_copy_in(guess, from, sizeof guess) == 0 ? is_password(password, guess) : -EFAULT;
}

PRIVCALL_DEFINE(DO_NOTHING) { return 1; }
