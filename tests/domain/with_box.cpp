// SPDX-License-Identifier: MIT
// A box and a domain in one process, from the headers alone. test_programs.py runs it.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

// With DOMAIN_FIRST set, a domain is made before the box's runtime starts.
void make_domain();
const bool made_early = std::getenv("DOMAIN_FIRST") != nullptr && (make_domain(), true);

#include <privbox.hpp>

privbox::domain* one;

bool handler_ran;

void make_domain() {
  std::signal(SIGUSR1, [](int) { handler_ran = !privbox::inside(); });
  auto made = privbox::domain::create();
  if (!made) {
    std::printf("refused: %s\n", made.error().what());
    std::exit(3);
  }
  one = new privbox::domain(*std::move(made));
}

bool is_boxed() { return getppid() > 0 && privbox::inside(); }

// An address can hold any bytes, and a twin beside domains cannot.
bool hides_unsafe_constants() {
  using namespace privbox::jit;
  static volatile u64 values[] = {0x7f00'00ef'010f, 0x5528'ae0f'1234, 0xffff'80ae'ae0f'0000};
  for (const u64 value : values) {
    auto* page = pointer_to<u8>(map_pages(kPage));
    Emitter out({page, kPage}, 0);
    out.constant(rax, value);
    out->ret();
    if (privbox::monitor::find_unsafe(page, kPage) != kPage) return false;
    mprotect(page, kPage, PROT_READ | PROT_EXEC);
    if (pointer_to<u64()>(address_of(page))() != value) return false;
  }
  return true;
}

int main() {
  if (!hides_unsafe_constants()) return 4;
  std::printf("before: %s\n", privbox::boxed<is_boxed>() ? "boxed" : "native");
  if (!made_early) privbox::invoke(make_domain);
  std::printf("after: %s\n", privbox::boxed<is_boxed>() ? "boxed" : "native");
  const bool after_signal = privbox::invoke([] { return raise(SIGUSR1) == 0 && is_boxed(); });
  std::printf("after a handler: %s\n", handler_ran && after_signal ? "boxed" : "native");
  const auto stray = [] { return open("/etc/passwd", O_RDONLY); };
  const int opened = privbox::invoke([&] { return one->call(stray).value(); });
  std::printf("from a box: %s\n", opened < 0 ? "filtered" : "escaped");
  const auto in_domain = one->call([stray] { return privbox::invoke(stray); });
  std::printf("in a domain: %s\n", *in_domain < 0 ? "filtered" : "escaped");
}
