// SPDX-License-Identifier: MIT
// A box and a domain in one process, from the headers alone. test_programs.py runs it.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

// With DOMAIN_FIRST set, a domain is made before the box's runtime starts.
void make_domain();
const bool made_early = std::getenv("DOMAIN_FIRST") != nullptr && (make_domain(), true);

#include <privbox.hpp>

privbox::domain* one;

void make_domain() {
  auto made = privbox::domain::create();
  if (!made) {
    std::printf("refused: %s\n", made.error().what());
    std::exit(3);
  }
  one = new privbox::domain(*std::move(made));
}

bool is_boxed() { return getppid() > 0 && privbox::inside(); }

int main() {
  std::printf("before: %s\n", privbox::boxed<is_boxed>() ? "boxed" : "native");
  if (!made_early) privbox::invoke(make_domain);
  std::printf("after: %s\n", privbox::boxed<is_boxed>() ? "boxed" : "native");
  const auto stray = [] { return open("/etc/passwd", O_RDONLY); };
  const int opened = privbox::invoke([&] { return one->call(stray).value(); });
  std::printf("from a box: %s\n", opened < 0 ? "filtered" : "escaped");
  const auto in_domain = one->call([stray] { return privbox::invoke(stray); });
  std::printf("in a domain: %s\n", *in_domain < 0 ? "filtered" : "escaped");
}
