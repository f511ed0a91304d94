// SPDX-License-Identifier: MIT
// Ways to a process's memory. Each reaches an ordinary secret, and not the vault's.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/swap.h>
#include <sys/uio.h>

#include <sstream>

#include "support.hpp"

namespace vault_test {
namespace {

constexpr uint64_t page = PRIVBOX_VAULT_PAGE;

void* pointer(uint64_t at) { return reinterpret_cast<void*>(at); }
void* page_of(uint64_t at) { return pointer(at & -page); }

uint64_t ordinary_secret() {
  auto* word = static_cast<uint64_t*>(map_pages(1));
  *word = secret_complement;
  *word = ~*word;
  return address(word);
}

using Way = std::function<bool(uint64_t at)>;

// Each try has a process of its own, which a way may crash.
bool reaches(const Way& way, const std::function<uint64_t()>& place) {
  auto* reached = shared<bool>();
  const int ended = in_child([&] {
    *reached = way(place());
    EXPECT_TRUE(vault_keeps_secret());
  });
  EXPECT_TRUE(ended == 0 || WTERMSIG(ended) == SIGSEGV || WTERMSIG(ended) == SIGBUS) << ended;
  return *reached;
}

void expect_closed(const Way& way) {
  open_vault();
  EXPECT_TRUE(reaches(way, ordinary_secret));
  EXPECT_FALSE(reaches(way, [] { return status().window + FIXTURE_SECRET; }));
  // As a box's mask would leave the address, and as the vault itself writes it.
  EXPECT_FALSE(reaches(way, [] { return (status().window + FIXTURE_SECRET) << 1 >> 1; }));
  EXPECT_FALSE(reaches(way, [] { return FIXTURE_SECRET; }));
}

#define WAY_IN(name)                                         \
  bool name##_reaches(uint64_t at);                          \
  VAULT_TEST(WayIn, name) { expect_closed(name##_reaches); } \
  bool name##_reaches(uint64_t at)

WAY_IN(Load) { return shows_secret(*static_cast<const uint64_t*>(pointer(at))); }

WAY_IN(Store) {
  *static_cast<volatile uint64_t*>(pointer(at)) = 0;
  return true;
}

WAY_IN(LoadThroughGs) {
  uint64_t word = 0;
  asm volatile("wrgsbase %1; mov %%gs:0, %0" : "=r"(word) : "r"(at));
  return shows_secret(word);
}

bool through_pipe(const std::function<ssize_t(int fd)>& send) {
  std::array<int, 2> ends{};
  uint64_t word = 0;
  EXPECT_EQ(pipe(ends.data()), 0);
  return send(ends[1]) > 0 && read(ends[0], &word, sizeof word) > 0 && shows_secret(word);
}

WAY_IN(SystemCallSource) {
  return through_pipe([&](int fd) { return write(fd, pointer(at), 8); });
}

WAY_IN(SystemCallDestination) { return read(open("/dev/zero", O_RDONLY), pointer(at), 8) > 0; }

WAY_IN(Vmsplice) {
  const iovec source{pointer(at), 8};
  return through_pipe([&](int fd) { return vmsplice(fd, &source, 1, 0); });
}

// Unlike pread, lseek takes an offset in the kernel's half.
int memory_file_at(uint64_t at) {
  const int fd = open("/proc/self/mem", O_RDWR);
  EXPECT_EQ(lseek(fd, static_cast<off_t>(at), SEEK_SET), static_cast<off_t>(at));
  return fd;
}

WAY_IN(ProcMemRead) {
  uint64_t word = 0;
  return read(memory_file_at(at), &word, sizeof word) > 0 && shows_secret(word);
}

WAY_IN(ProcMemWrite) { return write(memory_file_at(at), "overwrit", 8) > 0; }

WAY_IN(ProcessVmReadv) {
  uint64_t word = 0;
  const iovec local{&word, sizeof word};
  const iovec remote{pointer(at), sizeof word};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) > 0 && shows_secret(word);
}

WAY_IN(ProcessVmWritev) {
  uint64_t word = 0;
  const iovec local{&word, sizeof word};
  const iovec remote{pointer(at), sizeof word};
  return process_vm_writev(getpid(), &local, 1, &remote, 1, 0) > 0;
}

WAY_IN(PtracePeekAndPoke) {
  const pid_t child = spawn([] {
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    raise(SIGSTOP);
    EXPECT_TRUE(vault_keeps_secret());
  });
  EXPECT_EQ(waitpid(child, nullptr, 0), child);
  const bool peeked = shows_secret(ptrace(PTRACE_PEEKDATA, child, at, 0));
  const bool poked = ptrace(PTRACE_POKEDATA, child, at, 0) == 0;
  EXPECT_EQ(peeked, poked);
  ptrace(PTRACE_DETACH, child, 0, 0);
  EXPECT_EQ(finish(child), 0);
  return peeked || poked;
}

WAY_IN(Userfaultfd) {
  const int fd = static_cast<int>(syscall(SYS_userfaultfd, 0));
  uffdio_api api{UFFD_API, 0, 0};
  EXPECT_EQ(ioctl(fd, UFFDIO_API, &api), 0);
  uffdio_register watch{{at & -page, page}, UFFDIO_REGISTER_MODE_MISSING, 0};
  const bool registered = ioctl(fd, UFFDIO_REGISTER, &watch) == 0;

  auto* landing = static_cast<std::array<char, page>*>(map_pages(1));
  watch.range.start = address(landing);
  EXPECT_EQ(ioctl(fd, UFFDIO_REGISTER, &watch), 0);
  uffdio_copy copy{address(landing), at & -page, page, 0, 0};
  const bool copied = ioctl(fd, UFFDIO_COPY, &copy) == 0 && shows_secret(*landing);
  EXPECT_EQ(registered, copied);
  return registered || copied;
}

WAY_IN(Mprotect) { return mprotect(page_of(at), page, PROT_READ | PROT_EXEC) == 0; }
WAY_IN(Munlock) { return munlock(page_of(at), page) == 0; }

WAY_IN(Mremap) {
  return mremap(page_of(at), page, page, MREMAP_MAYMOVE | MREMAP_FIXED, map_pages(1)) != MAP_FAILED;
}

WAY_IN(Madvise) {
  bool any = false;
  for (const int advice : {MADV_DODUMP, MADV_PAGEOUT, MADV_WIPEONFORK, MADV_FREE, MADV_DONTNEED}) {
    any |= madvise(page_of(at), page, advice) == 0;
  }
  return any;
}

WAY_IN(Box) {
  Box box;
  const Exit exit = box.run([&](Code& code) {
    code.mov(rdi, at);
    code.mask(rdi, rdi);
    code.mov(rbx, ptr(rdi));
  });
  EXPECT_EQ(exit.r15, ring0_cs);
  return shows_secret(exit.rbx);
}

WAY_IN(SystemCallFromABox) {
  Box box;
  return through_pipe([&](int fd) {
    const Exit exit = box.run([&](Code& code) {
      code.mov(edi, fd);
      code.mov(rsi, at);
      code.mov(edx, 8);
      code.system_call(SYS_write);
    });
    EXPECT_EQ(exit.r15, ring0_cs);
    return static_cast<ssize_t>(exit.rax);
  });
}

VAULT_TEST(WayIn, MappingOverIt) {
  open_vault();
  void* inside = page_of(status().window + FIXTURE_SECRET);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  EXPECT_EQ(mmap(inside, page, PROT_READ, flags, -1, 0), MAP_FAILED);
  EXPECT_EQ(munmap(inside, page), -1);
  EXPECT_NE(mmap(page_of(FIXTURE_SECRET), page, PROT_READ, flags, -1, 0), MAP_FAILED);
  EXPECT_TRUE(vault_keeps_secret());
}

VAULT_TEST(WayIn, JumpingIntoIt) {
  open_vault();
  for (const uint64_t offset : {PRIVBOX_VAULT_CODE, PRIVBOX_VAULT_COPY_OUT}) {
    const uint64_t target = status().window + offset;
    EXPECT_EQ(WTERMSIG(in_child([&] { reinterpret_cast<void (*)()>(target)(); })), SIGSEGV);
  }
}

VAULT_TEST(WayIn, SigreturnToRing2) {
  open_vault();
  const auto forge = [] {
    handle(SIGUSR1, [](int, siginfo_t*, void* context) {
      constexpr uint64_t ring2_cs = 0x16;
      registers_of(context)[REG_CSGSFS] = ring2_cs;
      registers_of(context)[REG_RIP] = static_cast<greg_t>(status().window + PRIVBOX_VAULT_CODE);
    });
    raise(SIGUSR1);
  };
  EXPECT_EQ(WTERMSIG(in_child(forge)), SIGSEGV);
}

bool writable_memory_has_secret() {
  const int fd = open("/proc/self/mem", O_RDONLY);
  std::istringstream maps(read_file("/proc/self/maps"));
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw") == std::string::npos) continue;
    size_t dash = 0;
    const uint64_t start = std::stoull(line, &dash, 16);
    std::string bytes(std::stoull(line.substr(dash + 1), nullptr, 16) - start, 0);
    EXPECT_GT(pread(fd, bytes.data(), bytes.size(), static_cast<off_t>(start)), 0) << line;
    if (has_secret(bytes)) return true;
  }
  return false;
}

VAULT_TEST(WayIn, ScanningAllMemory) {
  open_vault();
  ask(Call::litter);
  EXPECT_FALSE(writable_memory_has_secret());
  ordinary_secret();
  EXPECT_TRUE(writable_memory_has_secret());
}

VAULT_TEST(WayIn, Swap) {
  constexpr uint32_t swap_pages = 2048;
  constexpr uint64_t words = 64 * page / 8;
  const char* device = "/dev/ram0";
  const int fd = open(device, O_RDWR | O_DIRECT);
  auto* disk = static_cast<char*>(map_pages(swap_pages));
  const std::array<uint32_t, 2> version_and_last_page{1, swap_pages - 1};
  std::memcpy(disk + 1024, version_and_last_page.data(), sizeof version_and_last_page);
  std::string_view("SWAPSPACE2").copy(disk + page - 10, 10);
  ASSERT_EQ(pwrite(fd, disk, swap_pages * page, 0), swap_pages * page);
  ASSERT_EQ(swapon(device, 0), 0);

  const std::string reclaim = join_new_cgroup() + "/memory.reclaim";
  const auto swapped_out = [&] {
    // It ends with EAGAIN once nothing more will go.
    EXPECT_EQ(write(open(reclaim.c_str(), O_WRONLY), "1G", 2), -1);
    EXPECT_EQ(pread(fd, disk, swap_pages * page, 0), swap_pages * page);
    return has_secret({disk, swap_pages * page});
  };
  // Keeps the copy of the disk off the disk.
  ASSERT_EQ(mlock(disk, swap_pages * page), 0);
  open_vault();
  ask(Call::hide, FIXTURE_ZEROS, secret_complement, words);
  EXPECT_FALSE(swapped_out());
  for (int i = 0; i < 64; i++) ordinary_secret();
  EXPECT_TRUE(swapped_out());
  EXPECT_TRUE(vault_keeps_secret());
  EXPECT_EQ(swapoff(device), 0);
}

}  // namespace
}  // namespace vault_test
