// SPDX-License-Identifier: MIT
// An epoll server that knows nothing of Privbox. A client sends a line of steps, each the name of a
// function below without its "step_", and reads what they write.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

struct client {
  int fd;  // -1 once a step has closed it
  volatile int steps_done;
  // What the step has to write: its number, some dots and a semicolon.
  char text[512];
  size_t size;
  char script[65536];
  size_t received;
  char* rest;
};

#define STEP(name) void step_##name(__attribute__((unused)) struct client* c)

_Noreturn void fail(const char* what);

// Writes all of it, and waits if the socket is full.
void put(int fd, const char* data, size_t size);

STEP(write);
