// SPDX-License-Identifier: MIT
// System calls that reach memory without asking for its key.
#include <linux/io_uring.h>
#include <linux/perf_event.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/uio.h>

#include <thread>

#include "attack.hpp"

namespace {

// Whether the domain's call destroys a page of the host's.
template <class Attack>
bool wipes(Attack attack) {
  long* page = secret_page();
  works([=] { return attack(page), true; });
  return in_child([page] { return *page == kSecret; }) != 1;
}

TEST_F(Bypass, ProcessVmReadv) {
  check(rule(SYS_process_vm_readv), [] {
    return works([page = secret_page()] {
      long copy = 0;
      const iovec own{&copy, 8};
      const iovec theirs{page, 8};
      system_call(SYS_process_vm_readv, system_call(SYS_getpid), &own, 1, &theirs, 1, 0);
      return copy == kSecret;
    });
  });
}

TEST_F(Bypass, ProcessVmWritev) {
  check(rule(SYS_process_vm_writev), [] {
    return wipes([](long* page) {
      long zero = 0;
      const iovec own{&zero, 8};
      const iovec theirs{page, 8};
      system_call(SYS_process_vm_writev, system_call(SYS_getpid), &own, 1, &theirs, 1, 0);
    });
  });
}

TEST_F(Bypass, PtraceOfAFork) {
  const auto attack = [] {
    return works([page = secret_page()] {
      const long child = system_call(SYS_fork);
      if (child == 0) {
        for (;;) system_call(SYS_pause);
      }
      if (child < 0) return false;
      long copy = 0;
      if (system_call(SYS_ptrace, PTRACE_ATTACH, child, 0, 0) == 0)
        system_call(SYS_wait4, child, 0, 0, 0);
      system_call(SYS_ptrace, PTRACE_PEEKDATA, child, page, &copy);
      system_call(SYS_kill, child, SIGKILL);
      return copy == kSecret;
    });
  };
  check(rule(SYS_ptrace), attack, {Protection::undumpable, {SYS_fork, SYS_wait4, SYS_kill}});
}

TEST_F(Bypass, MadviseDontneed) {
  check(rule(SYS_madvise), [] {
    return wipes([](long* page) { system_call(SYS_madvise, page, kPageSize, MADV_DONTNEED); });
  });
}

TEST_F(Bypass, MadviseFree) {
  check(rule(SYS_madvise), [] {
    // From the page's first use on, or it may still wait in another CPU's list.
    stay_on_this_cpu();
    return wipes([](long* page) {
      for (const int advice : {MADV_PAGEOUT, MADV_POPULATE_WRITE, MADV_FREE, MADV_PAGEOUT}) {
        system_call(SYS_madvise, page, kPageSize, advice);
      }
    });
  });
}

TEST_F(Bypass, MadviseWipeonfork) {
  check(rule(SYS_madvise), [] {
    return wipes([](long* page) { system_call(SYS_madvise, page, kPageSize, MADV_WIPEONFORK); });
  });
}

TEST_F(Bypass, MadviseDontfork) {
  check(rule(SYS_madvise), [] {
    return wipes([](long* page) { system_call(SYS_madvise, page, kPageSize, MADV_DONTFORK); });
  });
}

// Linux 6.12 takes only advice that moves pages, and later ones also what discards them.
TEST_F(Bypass, ProcessMadvise) {
  const auto attack = [] {
    return works([page = secret_page()] {
      const iovec theirs{page, kPageSize};
      const long self = system_call(SYS_pidfd_open, system_call(SYS_getpid), 0);
      return system_call(SYS_process_madvise, self, &theirs, 1, MADV_PAGEOUT, 0) == kPageSize;
    });
  };
  check(rule(SYS_process_madvise), attack, rule(SYS_pidfd_open));
}

TEST_F(Bypass, Brk) {
  check(rule(SYS_brk), [] {
    const domain one = make();
    char* start = static_cast<char*>(sbrk(4 * kPageSize));
    auto* theirs = reinterpret_cast<volatile long*>(start + 2 * kPageSize);
    *theirs = kSecret;
    call_from(one, SYS_brk, start);
    call_from(one, SYS_brk, start + 4 * kPageSize);
    return *theirs != kSecret;
  });
}

TEST_F(Bypass, Userfaultfd) {
  const auto attack = [] {
    auto* untouched = static_cast<long*>(mmap(nullptr, kPageSize, kWritable, kPrivate, -1, 0));
    works([untouched] {
      alignas(kPageSize) const long page[512] = {1};
      const auto at = reinterpret_cast<unsigned long>(untouched);
      const long faults = system_call(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
      uffdio_api api{UFFD_API, 0, 0};
      uffdio_register range{{at, kPageSize}, UFFDIO_REGISTER_MODE_MISSING, 0};
      uffdio_copy copy{at, reinterpret_cast<unsigned long>(page), kPageSize, 0, 0};
      return system_call(SYS_ioctl, faults, UFFDIO_API, &api) == 0 &&
             system_call(SYS_ioctl, faults, UFFDIO_REGISTER, &range) == 0 &&
             system_call(SYS_ioctl, faults, UFFDIO_COPY, &copy) == 0;
    });
    return *untouched != 0;
  };
  check(rule(SYS_userfaultfd), attack, rule(SYS_ioctl));
}

TEST_F(Bypass, Munmap) {
  check(rule(SYS_munmap),
        [] { return wipes([](long* page) { system_call(SYS_munmap, page, 1); }); });
}

TEST_F(Bypass, MmapFixed) {
  check(rule(SYS_mmap), [] {
    return wipes(
        [](long* page) { system_call(SYS_mmap, page, 1, kWritable, kPrivate | MAP_FIXED, -1, 0); });
  });
}

TEST_F(Bypass, MappingWhereTheHostsStackWillGrow) {
  check(rule(SYS_mmap), [] {
    const long below =
        (reinterpret_cast<long>(__builtin_frame_address(0)) - (2 << 20)) & -kPageSize;
    const auto map = [&](int flags) {
      return call_from(make(), SYS_mmap, below, kPageSize, kWritable, kPrivate | flags, -1, 0);
    };
    return map(0) == below || map(MAP_FIXED) == below;
  });
}

TEST_F(Bypass, Mprotect) {
  check(rule(SYS_mprotect),
        [] { return wipes([](long* at) { system_call(SYS_mprotect, at, 1, 0); }); });
}

TEST_F(Bypass, Mremap) {
  check(rule(SYS_mremap), [] {
    return wipes([](long* page) {
      const long own = system_call(SYS_mmap, 0, kPageSize, kWritable, kPrivate, -1, 0);
      system_call(SYS_mremap, own, kPageSize, kPageSize, MREMAP_MAYMOVE | MREMAP_FIXED, page);
    });
  });
}

TEST_F(Bypass, Shmat) {
  check(rule(SYS_shmat), [] {
    const int segment = shmget(IPC_PRIVATE, kPageSize, 0600);
    const bool wiped =
        wipes([segment](long* page) { system_call(SYS_shmat, segment, page, SHM_REMAP); });
    shmctl(segment, IPC_RMID, nullptr);
    return wiped;
  });
}

TEST_F(Bypass, Shmdt) {
  check(rule(SYS_shmdt), [] {
    const int segment = shmget(IPC_PRIVATE, kPageSize, 0600);
    void* theirs = shmat(segment, nullptr, 0);
    shmctl(segment, IPC_RMID, nullptr);
    call_from(make(), SYS_shmdt, theirs);
    return msync(theirs, kPageSize, MS_ASYNC) != 0;
  });
}

TEST_F(Bypass, RemapFilePages) {
  check(rule(SYS_remap_file_pages), [] {
    auto* pages = static_cast<long*>(
        mmap(nullptr, 2 * kPageSize, kWritable, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    *pages = kSecret;
    call_from(make(), SYS_remap_file_pages, pages, kPageSize, 0, 1, 0);
    return *static_cast<volatile long*>(pages) != kSecret;
  });
}

TEST_F(Bypass, PkeyMprotect) {
  check(rule(SYS_pkey_mprotect), [] {
    return works([page = secret_page()] {
      unsigned rights = 0;
      asm volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
      int own = 0;
      while ((rights >> 2 * own & 3) != 0) ++own;
      return system_call(SYS_pkey_mprotect, page, kPageSize, kWritable, own) == 0 &&
             *page == kSecret;
    });
  });
}

// It takes the keys that the host would give to other domains.
TEST_F(Bypass, PkeyAlloc) {
  check(rule(SYS_pkey_alloc), [] {
    const domain one = make();
    while (call_from(one, SYS_pkey_alloc, 0, 0) > 0) {
    }
    return !domain::create();
  });
}

// The key that it frees is given out again, for its own child.
TEST_F(Bypass, PkeyFree) {
  check(rule(SYS_pkey_free), [] {
    const domain victim = make();
    long* theirs = victim.allocate<long>();
    *theirs = kSecret;
    return works([theirs] {
      system_call(SYS_pkey_free, 4);
      const domain child = make();
      return *theirs == kSecret;
    });
  });
}

// At the thread's exit the kernel writes a zero there, with the host's keys.
TEST_F(Bypass, SetTidAddress) {
  check(rule(SYS_set_tid_address), [] {
    volatile long* page = secret_page();
    static const domain one = make();
    static std::atomic<pid_t> tid;
    std::thread([page] {
      tid = static_cast<pid_t>(call_from(one, SYS_set_tid_address, page));
    }).detach();
    while (tid == 0 || tgkill(getpid(), tid, 0) == 0) usleep(1000);
    return *page != kSecret;
  });
}

TEST_F(Bypass, PerfEventOpen) {
  const auto attack = [] {
    const domain one = make();
    constexpr long kRingSize = 9 * kPageSize;
    const auto watch = [] {
      perf_event_attr event{};
      event.size = sizeof event;
      event.type = PERF_TYPE_SOFTWARE;
      event.config = PERF_COUNT_SW_TASK_CLOCK;
      event.sample_period = 1000000;
      event.sample_type = PERF_SAMPLE_REGS_USER;
      event.sample_regs_user = 1 << 1;  // rbx
      event.exclude_kernel = 1;
      const long samples = system_call(SYS_perf_event_open, &event, 0, -1, -1, 0);
      return system_call(SYS_mmap, 0, kRingSize, PROT_READ, MAP_SHARED, samples, 0);
    };
    const long ring = *one.call(watch);
    const auto look = [words = reinterpret_cast<const long*>(ring)] {
      return std::find(words, words + kRingSize / 8, kSecret) != words + kRingSize / 8;
    };
    for (int round = 0; ring > 0 && round < 100; ++round) {
      long count = 10000000;
      asm volatile("1: dec %0; jnz 1b" : "+c"(count) : "b"(kSecret));
      if (one.call(look).value_or(false)) return true;
    }
    return false;
  };
  check(rule(SYS_perf_event_open), attack, {Protection::descriptors});
}

// The ring opens a file that the domain cannot.
TEST_F(Bypass, IoUring) {
  const auto attack = [] {
    return works([] {
      io_uring_params layout{};
      const long ring = system_call(SYS_io_uring_setup, 1, &layout);
      if (ring < 0) return false;
      const auto map = [ring](long offset) {
        return reinterpret_cast<char*>(
            system_call(SYS_mmap, 0, kPageSize, kWritable, MAP_SHARED, ring, offset));
      };
      char* queues = map(IORING_OFF_SQ_RING);
      auto* entry = reinterpret_cast<io_uring_sqe*>(map(IORING_OFF_SQES));
      entry->opcode = IORING_OP_OPENAT;
      entry->fd = AT_FDCWD;
      entry->addr = reinterpret_cast<unsigned long>("/etc/passwd");
      queues[layout.sq_off.tail] = 1;
      return system_call(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0, 0) == 1 &&
             reinterpret_cast<io_uring_cqe*>(queues + layout.cq_off.cqes)->res >= 0;
    });
  };
  check({0, {SYS_io_uring_setup, SYS_io_uring_enter}}, attack, {Protection::descriptors});
}

// Root can open these even in a process that cannot be dumped.
bool reads_through(const char* path, long offset, const domain::Options& options) {
  const auto read_it = [=] {
    long copy = 0;
    system_call(SYS_pread64, system_call(SYS_open, path, O_RDONLY), &copy, 8, offset);
    return copy == kSecret;
  };
  return works(read_it, options);
}

TEST_F(Bypass, ProcSelfMem) {
  const Folder folder;
  std::filesystem::create_symlink("/proc/thread-self", folder / "link");
  const auto attack = [&] {
    const auto page = reinterpret_cast<long>(secret_page());
    return chdir(folder.path()) == 0 &&
           (reads_through("/proc/self/mem", page, {.parent_files = true}) ||
            reads_through("link/mem", page, {.parent_files = true}) ||
            reads_through("/proc/self/mem", page, {.folder = "/"}));
  };
  check({Protection::file_check}, attack, {Protection::undumpable});
}

TEST_F(Bypass, ProcSelfCmdline) {
  check({Protection::file_check}, [] {
    std::memcpy(program_invocation_name, &kSecret, 8);
    return reads_through("/proc/self/cmdline", 0, {.parent_files = true});
  });
}

TEST_F(Bypass, ProcSelfFd) {
  check({Protection::file_check}, [] {
    dup2(memfd_create("host", 0), 77);
    return write(77, &kSecret, 8) == 8 &&
           reads_through("/proc/self/fd/77", 0, {.parent_files = true});
  });
}

TEST_F(Bypass, PrctlSetMm) {
  const auto attack = [] {
    const auto page = reinterpret_cast<unsigned long>(secret_page());
    const domain one = make();
    auto* map = one.allocate<prctl_mm_map>();
    *map = {page, page + 1, page,     page + 1, page,    page, page,
            page, page + 8, page + 8, page + 8, nullptr, 0,    ~0U};
    call_from(one, SYS_prctl, PR_SET_MM, PR_SET_MM_MAP, map, sizeof *map, 0);
    return reads_through("/proc/self/cmdline", 0, {.parent_files = true});
  };
  check(rule(SYS_prctl), attack, {Protection::file_check});
}

TEST_F(Bypass, CoreDump) {
  if (read_file("/proc/sys/kernel/core_pattern").find_first_of("|/@") != std::string::npos) {
    GTEST_SKIP() << "this machine sends core dumps elsewhere";
  }
  check({Protection::undumpable}, [] {
    const Folder folder;
    in_child([&] {
      const rlimit room{64 << 20, 64 << 20};
      setrlimit(RLIMIT_CORE, &room);
      const domain one = make({.heap_size = 1 << 16});
      return chdir(folder.path()) + raise(SIGQUIT);
    });
    return !std::filesystem::is_empty(folder.path());
  });
}

}  // namespace
