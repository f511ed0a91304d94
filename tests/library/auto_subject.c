/* SPDX-License-Identifier: MIT */
/* A program without Privbox, for `privbox run` to weigh. It says in which ring each part ended. */
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int ring(void) {
  int selector = 0;
  __asm__ volatile("mov %%cs, %0" : "=r"(selector));
  return selector & 3;
}

static int ring_after_calls(long most) {
  while (most-- != 0 && ring() != 0) getppid();
  return ring();
}

/* Its work is more new code than one turn may translate. */
static int ring_after_turn(int events) {
  struct epoll_event event;
  epoll_wait(events, &event, 1, 0);
  __asm__ volatile(".rept 3000\nmov (%%rsp), %%rax\njmp 1f\n1:\n.endr" ::: "rax", "cc");
  return ring();
}

static void run_loop(void) {
  const int events = epoll_create1(0);
  const int first = ring_after_turn(events);
  int last = first;
  for (int turn = 0; turn < 100; ++turn) last = ring_after_turn(events);
  printf("loop %d then %d\n", first, last);
}

int main(int argc, char** argv) {
  if (argc == 2 && strcmp(argv[1], "loop") == 0) {
    run_loop();
    return 0;
  }
  if (argc == 2 && strcmp(argv[1], "briefly") == 0) {
    printf("briefly %d\n", ring_after_calls(2000));
    return 0;
  }
  const long many = 20000000;
  const int busy = ring_after_calls(many);

  unsigned char* code =
      mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *code = 0xc3;
  void (*generated)(void) = NULL;
  memcpy(&generated, &code, sizeof generated);
  int boxed_returns = 0;
  for (int call = 0; call < 100000; ++call) {
    generated();
    boxed_returns += ring() == 0;
  }

  const int again = ring_after_calls(many);
  if (fork() == 0) _exit(10 * ring() + ring_after_calls(many));
  int status = 0;
  wait(&status);
  printf("busy %d, generated %s, again %d, child %d then %d\n", busy,
         boxed_returns < 10000 ? "left" : "stayed", again, WEXITSTATUS(status) / 10,
         WEXITSTATUS(status) % 10);
  return 0;
}
