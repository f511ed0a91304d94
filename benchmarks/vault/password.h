/* SPDX-License-Identifier: MIT */
/* The work that every side of the benchmark guards. */
#ifndef PRIVBOX_BENCH_PASSWORD_H
#define PRIVBOX_BENCH_PASSWORD_H

#define PASSWORD "sixteen letters"

enum { PASSWORD_SIZE = sizeof PASSWORD };
enum { CHECK_PASSWORD, DO_NOTHING };

static inline int is_password(const char* password, const char* guess) {
  char difference = 0;
  for (int at = 0; at < PASSWORD_SIZE; ++at) difference |= (char)(password[at] ^ guess[at]);
  return difference == 0;
}

#endif
