// SPDX-License-Identifier: MIT
#include <privbox.h>
#include <stdio.h>

#include "ring.h"

PRIVBOX_MARKER static void look_around(void) {
  const int inside = privbox_inside();
  const int outside = privbox_outside(privbox_inside);
  const int back_inside = privbox_inside();
  printf("loaded: mode %s, ring %d, inside %d, outside %d, back inside %d", privbox_mode(), ring(),
         inside, outside, back_inside);
}

void report(void) {
  if (privbox_load(look_around) != 0) return;
  privbox_invoke(look_around);
  printf(", after %d\n", privbox_inside());
}
