// SPDX-License-Identifier: MIT
// zlib in a domain. It does its work, and when it goes wrong the host carries on.
#include <fcntl.h>
#include <sys/syscall.h>
#include <zlib.h>

#include <cstdio>
#include <cstring>
#include <privbox.hpp>
#include <string>

int main() {
  auto zlib = privbox::domain::create();
  if (!zlib) {
    std::fprintf(stderr, "no domain: %s\n", zlib.error().what());
    return 77;
  }
  zlib->load("libz.so.1").value();
  const auto pack = zlib->gate<decltype(compress)>("compress").value();
  const auto open_file = zlib->gate<decltype(gzopen)>("gzopen").value();

  // The host can reach the domain's heap. The domain cannot reach the host's.
  struct Work {
    Bytef text[4096];
    Bytef packed[4096];
    uLongf size;
    char path[32];
  };
  Work* work = zlib->allocate<Work>();
  *work = {{}, {}, sizeof work->packed, "/etc/passwd"};
  std::memset(work->text, 'z', sizeof work->text);
  const int status = pack(work->packed, &work->size, work->text, sizeof work->text).value();
  std::printf("compress:   status %d, 4096 bytes to %lu\n", status, work->size);

  std::string secret(64, 's');
  const auto wild = pack(reinterpret_cast<Bytef*>(secret.data()), &work->size, work->text, 4096);
  std::printf("wild write: %s\n", wild ? "it went through" : wild.error().what());

  const auto log = [](privbox::domain::SystemCall& call) -> long {
    const char* path = call.text(1);
    const long result = call.proceed();
    std::printf("stray open: %s: %s\n", path != nullptr ? path : "?",
                result < 0 ? std::strerror(static_cast<int>(-result)) : "it went through");
    return result;
  };
  zlib->filter(SYS_openat, log).value();
  const gzFile file = open_file(work->path, "r").value();

  const bool intact = secret == std::string(64, 's');
  std::printf("the host goes on, and its secret is %s\n", intact ? "intact" : "damaged");
  return status == Z_OK && !wild && file == nullptr && intact ? 0 : 1;
}
