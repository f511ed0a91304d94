/* SPDX-License-Identifier: MIT */
#pragma once

static inline int ring(void) {
  int selector = 0;
  __asm__ volatile("mov %%cs, %0" : "=r"(selector));
  return selector & 3;
}
