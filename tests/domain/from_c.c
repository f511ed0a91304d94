// SPDX-License-Identifier: MIT
// The C interface, as a C program uses it. test_programs.py runs it, with the plug-in's path.
#include <errno.h>
#include <fcntl.h>
#include <privbox/domain.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int failures;

static void expect(bool holds, const char* what) {
  if (!holds) failures += printf("failed: %s (%s)\n", what, privbox_domain_error()) != 0;
}

#define EXPECT(condition) expect(condition, #condition)

struct pair {
  double first;
  long second;
};

PRIVBOX_DOMAIN_GATE(count, "count", int);
PRIVBOX_DOMAIN_GATE(shout, "shout", char*, const char*, double);
PRIVBOX_DOMAIN_GATE(missing, "missing", void);
PRIVBOX_DOMAIN_GATE(leave, "_exit", void, int);
PRIVBOX_DOMAIN_GATE(fill, "memset", void*, void*, int, size_t);
PRIVBOX_DOMAIN_GATE(open_file, "open", int, const char*, int);
PRIVBOX_DOMAIN_GATE(write_file, "write", long, int, const void*, size_t);
PRIVBOX_DOMAIN_GATE(as_bool, "abs", bool, int);
PRIVBOX_DOMAIN_GATE(call_with_many, "call_with_many", double,
                    struct pair (*)(char, short, int, long, float, bool, const char*, struct pair,
                                    int, int, int, double));
PRIVBOX_DOMAIN_GATE(call_plainly, "call_plainly", long, long (*)(void));

PRIVBOX_DOMAIN_CALLBACK(on_many, add_up, struct pair, char, short, int, long, float, bool,
                        const char*, struct pair, int, int, int, double);
PRIVBOX_DOMAIN_CALLBACK(on_nothing, read_context, long);

static struct pair add_up(void* domain, char a, short b, int c, long d, float e, unsigned char f,
                          privbox_domain_ptr g, struct pair h, int i, int j, int k, double l) {
  char text[6];
  EXPECT(privbox_domain_read_text(domain, text, g, 5) == -EINVAL && text[0] == '\0');
  EXPECT(privbox_domain_read_text(domain, text, g, 6) == 0 && strcmp(text, "seven") == 0);
  EXPECT(a == 1 && b == -2 && c == 3 && d == 4 && e == 5.5F && f == 1 && h.first == 8.5);
  EXPECT(h.second == 8 && i == 9 && j == 10 && k == 11 && l == 12.5);
  return (struct pair){l, k};
}

static long read_context(void* context) { return *(long*)context; }

static void check_gates(struct privbox_domain* domain) {
  int number = 0;
  EXPECT(count(domain, NULL) == 0 && count(domain, &number) == 0 && number == 42);
  char* theirs = NULL;
  char text[16];
  EXPECT(shout(domain, &theirs, "pi", 3.14) == 0);
  EXPECT(privbox_domain_write(domain, PRIVBOX_DOMAIN_PTR(theirs), "X", 1) == 0);
  EXPECT(privbox_domain_read(domain, text, PRIVBOX_DOMAIN_PTR(theirs), 7) == 0);
  EXPECT(strcmp(text, "XI 3.1") == 0);
  EXPECT(privbox_domain_read(domain, text, PRIVBOX_DOMAIN_PTR(&number), 1) == -EINVAL);
  EXPECT(privbox_domain_write(domain, PRIVBOX_DOMAIN_PTR(&number), text, 1) == -EINVAL);
  bool truth = false;
  EXPECT(as_bool(domain, &truth, 2) == 0 && *(unsigned char*)&truth == 1);
  EXPECT(missing(domain, NULL) == -ENOENT && strstr(privbox_domain_error(), "missing") != NULL);
  EXPECT(fill(domain, NULL, &number, 0, 4) == -EFAULT && privbox_domain_error_code() == SIGSEGV);
  EXPECT(leave(domain, NULL, 3) == -ECANCELED && privbox_domain_error_code() == 3);
}

static void check_callbacks(struct privbox_domain* domain) {
  static long secret = -512;
  long got = 0;
  double sum = 0;
  EXPECT(call_plainly(domain, &got, on_nothing) == -EFAULT);
  EXPECT(PRIVBOX_DOMAIN_ALLOW(domain, on_nothing, &secret) == 0);
  EXPECT(PRIVBOX_DOMAIN_ALLOW(domain, on_nothing, NULL) == -EINVAL);
  EXPECT(call_plainly(domain, &got, on_nothing) == 0 && got == secret);
  EXPECT(PRIVBOX_DOMAIN_ALLOW(domain, on_many, domain) == 0);
  EXPECT(call_with_many(domain, &sum, on_many) == 0 && sum == 23.5);
}

static void check_sharing(struct privbox_domain* domain) {
  struct privbox_shared* memory = NULL;
  EXPECT(privbox_shared_create(&memory, 0) == -EINVAL && privbox_shared_create(&memory, 1) == 0);
  char* byte = privbox_shared_data(memory);
  EXPECT(privbox_domain_share(domain, memory, PRIVBOX_ACCESS_READ) == 0);
  EXPECT(fill(domain, NULL, byte, 'x', 1) == -EFAULT);
  EXPECT(privbox_domain_share(domain, memory, PRIVBOX_ACCESS_WRITE) == 0);
  EXPECT(fill(domain, NULL, byte, 'x', 1) == 0 && *byte == 'x');
  int ends[2];
  char got = 0;
  EXPECT(pipe(ends) == 0 && privbox_domain_share_descriptor(domain, -1) == -EINVAL);
  EXPECT(write_file(domain, NULL, privbox_domain_share_descriptor(domain, ends[1]), byte, 1) == 0);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  EXPECT(read(ends[0], &got, 1) == 1 && got == 'x');
  privbox_shared_destroy(memory);

  void* block = privbox_domain_allocate(domain, 900000);
  EXPECT(block != NULL && privbox_domain_allocate(domain, 900000) == NULL);
  privbox_domain_release(domain, block);
  EXPECT(privbox_domain_allocate(domain, 900000) == block);
}

static long open_null_instead(struct privbox_system_call* call, void* seen) {
  const long none[6] = {0};
  EXPECT(privbox_call_number(call) == SYS_openat && privbox_call_argument(call, 0) == AT_FDCWD);
  EXPECT(privbox_call_impersonate(call, SYS_getpid, none) == getpid());
  EXPECT(privbox_call_write(call, 1, "x", 1) == -EFAULT);
  EXPECT(privbox_call_read(call, 1, seen, 6) == 0);
  EXPECT(strcmp(privbox_call_text(call, 1), "/none") == 0);
  privbox_call_set(call, 1, (long)privbox_call_stage(call, "/null", 6));
  return privbox_call_proceed(call);
}

static void check_filters(struct privbox_domain* domain) {
  static char seen[6];
  int file = 0;
  EXPECT(open_file(domain, &file, "/none", O_RDONLY) == 0 && file < 0);
  EXPECT(privbox_domain_filter(domain, SYS_openat, open_null_instead, seen) == 0);
  EXPECT(open_file(domain, &file, "/none", O_RDONLY) == 0 && file > 0);
  EXPECT(strcmp(seen, "/none") == 0);
}

int main(int argc, char** argv) {
  struct privbox_domain* domain = NULL;
  struct privbox_domain_options options = {.folder = "/dev", .heap_size = 1};
  EXPECT(privbox_domain_create(&domain, &options) == -EINVAL && domain == NULL);
  options.heap_size = 1 << 20;
  if (argc != 2 || privbox_domain_create(&domain, &options) != 0) return 2;
  EXPECT(privbox_domain_load(domain, "libnothing.so") == -ENOENT);
  EXPECT(privbox_domain_load(domain, argv[1]) == 0);
  check_gates(domain);
  check_callbacks(domain);
  check_sharing(domain);
  check_filters(domain);
  privbox_domain_destroy(domain);
  return failures;
}
