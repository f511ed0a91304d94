/* SPDX-License-Identifier: MIT */
/* A plug-in that calls whichever other one is in the global scope, through a read-only slot. */
int answer(int* ring);

int ask(int* ring) { return 10 + answer(ring); }
