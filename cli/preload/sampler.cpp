// SPDX-License-Identifier: MIT
// For `privbox profile`: now and then, a watched call notes its stack and its thread's clocks.
#include "sampler.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unwind.h>

#include <cstdarg>
#include <ctime>
#include <string_view>

#include "../../base/report_file.hpp"
#include "protocol.hpp"
#include "request.hpp"

namespace privbox::preload {
namespace {

using base::i64;
using base::u32;
using base::u64;

// Samples are close at first, so that a short run has some, and then grow rare and cheap.
constexpr u64 kFirstSpacing = 16;
constexpr u64 kLastSpacing = 1000;

struct Clocks {
  i64 cpu_ns;
  i64 user_ns;

  static Clocks now() {
    timespec cpu{};
    rusage usage{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu);
    getrusage(RUSAGE_THREAD, &usage);
    return {cpu.tv_sec * 1'000'000'000 + cpu.tv_nsec,
            usage.ru_utime.tv_sec * 1'000'000'000 + usage.ru_utime.tv_usec * 1000};
  }
};

struct Interval {
  i64 thread;
  Clocks start;
  u64 calls;
  u64 calls_so_far;
  u64 waits = 0;
  u64 ready = 0;
};

constinit thread_local Interval interval [[gnu::tls_model("initial-exec")]] = {};

// The calls that batching can group.
bool is_stream_transfer(std::string_view wrapper, int fd) {
  constexpr std::array kTransfers = {"read",       "__read_chk", "readv",   "recv",
                                     "__recv_chk", "recvfrom",   "recvmsg", "write",
                                     "writev",     "send",       "sendto",  "sendmsg"};
  if (std::find(kTransfers.begin(), kTransfers.end(), wrapper) == kTransfers.end()) return false;
  const i64 flags = base::system_call(SYS_fcntl, fd, F_GETFL);
  if (flags < 0 || (flags & O_NONBLOCK) == 0) return false;
  int type = 0;
  socklen_t size = sizeof type;
  base::system_call(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, base::address_of(&type),
                    base::address_of(&size));
  return type == SOCK_STREAM;
}

// One for all threads, since their stacks may be small.
class Line {
 public:
  void begin(const char* wrapper, bool transfer, const Clocks& now) {
    size_ = 0;
    add(interval.thread, " ", interval.calls, " ", now.cpu_ns - interval.start.cpu_ns, " ",
        now.user_ns - interval.start.user_ns, " ", interval.waits, " ", interval.ready, " ",
        transfer ? 1 : 0, " ", wrapper);
  }

  // False if there is no room for more.
  bool add_frame(u64 pc) {
    dl_find_object found{};
    if (_dl_find_object(base::pointer_to<void>(pc), &found) != 0) return true;
    const link_map& object = *found.dlfo_link_map;
    if (std::string_view(object.l_name) == request().library.data()) return true;
    const std::string_view path = object.l_name[0] != '\0' ? object.l_name : program.data();
    if (size_ + 2 * path.size() + 32 > text_.size()) return false;
    add(path.empty() ? " -" : " ");
    for (const unsigned char letter : path) {
      text_[size_++] = base::kHexDigits[letter >> 4];
      text_[size_++] = base::kHexDigits[letter & 15];
    }
    add(" ", base::BareHex{pc - object.l_addr});
    return true;
  }

  void append_to(const base::ReportFile& file) {
    add("\n");
    file.append(text_.data(), size_);
  }

  std::array<char, PATH_MAX> program{};

 private:
  template <class... Parts>
  void add(Parts... parts) {
    base::Writer writer(&text_[size_], text_.size() - size_);
    size_ += (writer << ... << parts).size();
  }

  std::array<char, 1 << 16> text_{};
  std::size_t size_ = 0;
};

constinit Line line;
constinit base::ReportFile samples;
std::atomic<i64> line_taken_in;  // a process id, so that a fork frees it

_Unwind_Reason_Code add_frame(_Unwind_Context* frame, void* /*unused*/) {
  return line.add_frame(_Unwind_GetIP(frame) - 1) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

bool write_sample(const char* wrapper, int fd) {
  const Clocks now = Clocks::now();
  const i64 pid = base::system_call(SYS_getpid);
  if (line_taken_in.exchange(pid) == pid) return false;
  line.begin(wrapper, is_stream_transfer(wrapper, fd), now);
  _Unwind_Backtrace(add_frame, nullptr);
  line.append_to(samples);
  line_taken_in = 0;
  return true;
}

}  // namespace

void start_sampling() {
  is_sampling = true;
  samples.open(kSamplesVariable, O_APPEND);
  base::system_call(SYS_readlink, base::address_of("/proc/self/exe"),
                    base::address_of(line.program.data()), line.program.size() - 1);
}

void count_wait(int ready) {
  if (ready <= 0) return;
  ++interval.waits;
  interval.ready += ready;
}

unsigned take_sample(const char* wrapper, long first_argument) {
  if (!samples.is_open()) return kLastSpacing;
  const int saved_errno = errno;
  const i64 thread = base::system_call(SYS_gettid);
  if (thread != interval.thread) {
    interval = {thread, Clocks::now(), 0, 0};
  } else if (write_sample(wrapper, static_cast<int>(first_argument))) {
    interval = {thread, Clocks::now(), 0, interval.calls_so_far + interval.calls};
  }
  // At random, or a loop's rhythm could hide some of its calls.
  const u64 spacing = std::min(kFirstSpacing + interval.calls_so_far / 64, kLastSpacing);
  const u32 skipped = (interval.start.cpu_ns * 0x9e3779b97f4a7c15 >> 32) % (2 * spacing);
  interval.calls += skipped + 1;
  errno = saved_errno;
  return skipped;
}

}  // namespace privbox::preload
