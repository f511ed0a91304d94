// SPDX-License-Identifier: MIT
// Signals and exec, call by call and flag by flag. test_programs.py runs this free and confined, in
// an empty directory, and Linux's answers are the right ones.
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kAutoDisarm = (int)(1U << 31), kUnsupportedFlag = 0x400 };
static const int kFaults[] = {SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGSYS};

static char* self;
static volatile sig_atomic_t handled;
static unsigned long mask_in_handler;
static stack_t stack_in_handler;
static char alternate[1 << 16];

static const char* outcome(long result) { return result < 0 ? strerrorname_np(errno) : "ok"; }

static sigset_t only(int number) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, number);
  return set;
}

static void change_mask(int how, int number) {
  const sigset_t set = only(number);
  sigprocmask(how, &set, NULL);
}

static unsigned long blocked(void) {
  sigset_t set;
  sigprocmask(SIG_BLOCK, NULL, &set);
  return set.__val[0];
}

static unsigned long pending(void) {
  sigset_t set;
  sigpending(&set);
  return set.__val[0];
}

static void note(int number) {
  (void)number;
  ++handled;
  mask_in_handler = blocked();
  sigaltstack(NULL, &stack_in_handler);
}

static void handle(int number, void (*handler)(int), int flags) {
  const struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
  sigaction(number, &action, NULL);
}

static void in_child(const char* name, void (*probe)(int), int argument) {
  if (fork() == 0) {
    printf("%s %d:", name, argument);
    probe(argument);
    _exit(0);
  }
  int status = 0;
  wait(&status);
  printf(" status %#x\n", status & ~WCOREFLAG);
}

static void wait_under_mask(int way) {
  const int numbers[] = {SIGUSR1, way < 4 ? SIGUSR2 : SIGBUS};
  for (int index = 0; index < 2; ++index) {
    handle(numbers[index], note, SA_RESTART);
    change_mask(SIG_BLOCK, numbers[index]);
    if (way < 4 || index == 1) raise(numbers[index]);
  }
  const sigset_t during = only(SIGHUP);
  struct epoll_event event;
  int result = 0;
  if (way % 4 == 0) result = sigsuspend(&during);
  if (way % 4 == 1) result = ppoll(NULL, 0, NULL, &during);
  if (way % 4 == 2) result = pselect(0, NULL, NULL, NULL, NULL, &during);
  if (way % 4 == 3) result = epoll_pwait(epoll_create1(0), &event, 1, -1, &during);
  printf(" %s %d %lx %lx", outcome(result), handled, mask_in_handler, blocked());
}

static void send_a_blocked_fault(int number) {
  handle(number, note, 0);
  change_mask(SIG_BLOCK, number);
  raise(number);
  kill(getpid(), number);
  printf(" %d %lx", handled, pending());
  if (fork() == 0) _exit(printf(" child %lx", pending()));
  wait(NULL);
  const sigset_t set = only(number);
  siginfo_t info;
  printf(" %d", sigwaitinfo(&set, &info));
  change_mask(SIG_UNBLOCK, number);
  printf(" %d %d %lx", info.si_pid == getpid(), handled, pending());
  change_mask(SIG_BLOCK, number);
  raise(number);
  handle(number, SIG_IGN, 0);
  printf(" %lx", pending());
}

static void* await(void* number) {
  const sigset_t set = only(*(int*)number);
  printf(" %d", sigwaitinfo(&set, NULL));
  return NULL;
}

static void await_in_another_thread(int number) {
  change_mask(SIG_BLOCK, number);
  pthread_t thread;
  pthread_create(&thread, NULL, await, &number);
  usleep(20000);
  kill(getpid(), number);
  pthread_join(thread, NULL);
}

static void use_alternate_stack(int flags) {
  stack_t stack = {alternate, flags, sizeof alternate};
  printf(" %s", outcome(sigaltstack(&stack, NULL)));
  handle(SIGUSR1, note, SA_ONSTACK);
  raise(SIGUSR1);
  sigaltstack(NULL, &stack);
  printf(" %x %zu, then %x %zu", stack_in_handler.ss_flags, stack_in_handler.ss_size,
         stack.ss_flags, stack.ss_size);
}

static void read_action_back(int flags) {
  struct sigaction action = {.sa_handler = note, .sa_flags = flags};
  sigfillset(&action.sa_mask);
  sigaction(SIGUSR1, &action, NULL);
  raise(SIGUSR1);
  sigaction(SIGUSR1, NULL, &action);
  printf(" %x %lx %lx %d", action.sa_flags, action.sa_mask.__val[0], mask_in_handler,
         action.sa_handler == note);
}

static void show_trailer(int number, siginfo_t* info, void* frame) {
  const char* state = (const char*)((ucontext_t*)frame)->uc_mcontext.fpregs;
  const struct _fpx_sw_bytes* sizes = (const void*)(state + 464);
  printf(" %d %d %u %u %x", number, info->si_code, sizes->xstate_size, sizes->extended_size,
         *(const unsigned*)(state + sizes->xstate_size));
}

static void queue_with_code(int code) {
  const struct sigaction action = {.sa_sigaction = show_trailer, .sa_flags = SA_SIGINFO};
  sigaction(SIGUSR1, &action, NULL);
  const siginfo_t info = {.si_signo = SIGUSR1, .si_code = code};
  printf(" %s", outcome(syscall(SYS_rt_sigqueueinfo, getpid(), SIGUSR1, &info)));
  printf(" %s", outcome(syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, getpid(), 0),
                                SIGUSR1, NULL, 0)));
}

static void leave_at_once(int number) { _exit(number); }

static void signal_without_a_stack(int number) {
  const stack_t stack = {alternate, 0, sizeof alternate};
  sigaltstack(&stack, NULL);
  handle(SIGSEGV, leave_at_once, SA_ONSTACK);
  handle(number, note, 0);
  char* nowhere = mmap(NULL, 1 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  __asm__ volatile("mov %0, %%rsp; syscall; ud2"
                   :
                   : "d"(nowhere + (1 << 15)), "a"(SYS_kill), "D"(getpid()), "S"(number));
}

static void show_inheritance(void) {
  printf(" %lx %lx %s", blocked(), pending(), (const char*)getauxval(AT_EXECFN));
  for (int number = 1; number < SIGRTMIN - 2; ++number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_DFL)
      printf(" %d", number);
  }
}

static void inherit(int number) {
  change_mask(SIG_BLOCK, number);
  raise(number);
  handle(number == SIGSYS ? SIGSEGV : SIGSYS, SIG_IGN, 0);
  handle(SIGUSR2, note, 0);
  execl(self, self, "show", NULL);
}

static void make_file(const char* name, const void* bytes, size_t size, int mode) {
  const int file = open(name, O_CREAT | O_WRONLY | O_TRUNC, mode);
  if (write(file, bytes, size) < 0) abort();
  close(file);
}

static void make_script(const char* name, const char* text) {
  make_file(name, text, strlen(text), 0755);
}

static void run_script(int index) {
  char long_name[400] = "#!";
  char long_argument[400] = "#!/bin/echo ";
  memset(long_name + 2, 'n', 300);
  memset(long_argument + strlen(long_argument), 'a', 300);
  const char* texts[] = {"#!./missing\n", "#!./plain\n",
                         "#!.\n",         "#!\n",
                         "echo\n",        "",
                         "#!./script\n",  "#! /bin/echo  a  b \t\n",
                         "#!/bin/echo",   "#!./text\n",
                         long_name,       long_argument};
  make_script("script", texts[index]);
  printf(" %s", outcome(execl("./script", "name", "one", NULL)));
}

static void run_chain(int length) {
  char name[16] = "/bin/echo";
  for (int index = 0; index < length; ++index) {
    char line[32];
    snprintf(line, sizeof line, "#!%s\n", name);
    snprintf(name, sizeof name, "./link%c", '0' + index);
    make_script(name, line);
  }
  printf(" %s", outcome(execl(name, "name", NULL)));
}

static void run_with_loader(int index) {
  struct {
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    char loader[16];
  } file = {{ELFMAG "\2\1\1", ET_DYN, EM_X86_64, 1, 0, 64, 0, 0, 64, 56, 1, 0, 0, 0},
            {PT_INTERP, PF_R, 120, 0, 0, 16, 16, 1},
            ""};
  strcpy(file.loader, (const char*[]){"./missing", "./plain", "./text"}[index]);
  make_file("program", &file, sizeof file, 0755);
  printf(" %s", outcome(execl("./program", "name", NULL)));
}

static void run_at(int index) {
  const int file = open("/bin/true", O_PATH | O_CLOEXEC);
  const int here = open(".", O_PATH);
  char by_number[32];
  snprintf(by_number, sizeof by_number, "/proc/self/fd/%d", file);
  const struct {
    const char* path;
    int base, flags;
  } calls[] = {{"", file, AT_EMPTY_PATH},
               {"", file, 0},
               {"soft", here, 0},
               {"soft", here, AT_SYMLINK_NOFOLLOW},
               {"soft", AT_FDCWD, AT_SYMLINK_NOFOLLOW},
               {"soft", here, 1},
               {"soft", 99, 0},
               {"soft", file, 0},
               {"", here, AT_EMPTY_PATH},
               {by_number, AT_FDCWD, 0}};
  char* words[] = {"true", NULL};
  printf(" %s", outcome(execveat(calls[index].base, calls[index].path, words, environ,
                                 calls[index].flags)));
}

// In a child that shares its memory, and then in the process itself.
static void use_descriptor(int number) {
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  if ((rlim_t)number >= limit.rlim_cur) return;
  char script[32];
  snprintf(script, sizeof script, "echo -n ' written' >&%d", number);
  char* words[] = {"bash", "-c", script, NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, 1, number);
  printf("%.0d", posix_spawn(NULL, "/bin/bash", &actions, NULL, words, environ));
  wait(NULL);
  printf(" %d", dup2(1, number));
  execv("/bin/bash", words);
}

int main(int count, char** words) {
  self = words[0];
  setvbuf(stdout, NULL, _IONBF, 0);
  if (count > 1) return show_inheritance(), 0;
  for (int way = 0; way < 8; ++way) in_child("wait", wait_under_mask, way);
  for (int index = 0; index < 6; ++index) {
    in_child("blocked", send_a_blocked_fault, kFaults[index]);
    in_child("awaited", await_in_another_thread, kFaults[index]);
    in_child("inherited", inherit, kFaults[index]);
  }
  const int stack_flags[] = {0, SS_ONSTACK, 4, kAutoDisarm};
  for (int index = 0; index < 4; ++index)
    in_child("stack", use_alternate_stack, stack_flags[index]);
  in_child("action", read_action_back, kUnsupportedFlag | SA_NODEFER);
  in_child("action", read_action_back, (int)SA_RESETHAND);
  in_child("queued", queue_with_code, 1);
  in_child("stackless", signal_without_a_stack, SIGUSR1);
  make_file("plain", "", 0, 0644);
  make_script("text",
              "Text that is as long as the header of an ELF file, and is not one of those.\n");
  if (symlink("/bin/true", "soft") != 0) return 1;
  for (int index = 0; index < 12; ++index) in_child("script", run_script, index);
  for (int length = 5; length <= 6; ++length) in_child("chain", run_chain, length);
  for (int index = 0; index < 3; ++index) in_child("loader", run_with_loader, index);
  for (int index = 0; index < 10; ++index) in_child("execveat", run_at, index);
  for (int number = 1023; number <= 1024; ++number) in_child("descriptor", use_descriptor, number);
  return 0;
}
