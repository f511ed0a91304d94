// SPDX-License-Identifier: MIT
// Arguments, results and exceptions at the edge of a box, and what stays inside it.
#include <algorithm>
#include <array>
#include <complex>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "support.hpp"

bool boxed_in_another_file();

namespace {

bool where() { return is_boxed(); }

TEST(Calls, RunInTheBoxAndReturnNatively) {
  EXPECT_TRUE(privbox::boxed<where>());
  EXPECT_TRUE(is_native());
  EXPECT_FALSE(where());
  EXPECT_EQ(privbox::mode(), wants_ring_0() ? privbox::Mode::kernel : privbox::Mode::user);
}

TEST(Calls, WorkFromSeveralTranslationUnits) { EXPECT_TRUE(boxed_in_another_file()); }

struct Large {
  std::array<long, 40> values;
};

long double mixed(char a, double b, long c, float d, Large e, int f, int g, int h, int i, int j,
                  long double k, std::complex<double> l) {
  return is_boxed() ? a + b + c + d + e.values[39] + f + g + h + i + j + k + l.imag() : -1;
}

TEST(Calls, PassAnyArguments) {
  Large large{};
  large.values[39] = 1000;
  EXPECT_EQ(privbox::boxed<mixed>(1, 0.5, 2, 0.25F, large, 3, 4, 5, 6, 7, 0.125L, {0, 100}),
            1128.875L);
}

std::unique_ptr<std::string> append(std::unique_ptr<std::string> text, const std::string& more) {
  *text += more;
  return text;
}
int& first(std::vector<int>& values) noexcept { return values[0]; }

struct Pinned {
  explicit Pinned(int number) : value(number) {}
  Pinned(Pinned&&) = delete;
  int value;
};
Pinned pin(int value) { return Pinned(value); }

TEST(Calls, KeepTheSignature) {
  static_assert(std::is_same_v<decltype(&privbox::boxed<append>), decltype(&append)>);
  static_assert(std::is_same_v<decltype(&privbox::boxed<first>), decltype(&first)>);
  EXPECT_EQ(*privbox::boxed<append>(std::make_unique<std::string>("ring "), "0"), "ring 0");
  std::vector<int> values{1};
  EXPECT_EQ(&privbox::boxed<first>(values), values.data());
  EXPECT_EQ(privbox::boxed<pin>(7).value, 7);
}

TEST(Calls, InvokeTakesWhatStdInvokeTakes) {
  const std::string text = "four";
  EXPECT_EQ(privbox::invoke(&std::string::size, text), 4U);
  EXPECT_TRUE(privbox::invoke(hidden(&where)));
  EXPECT_EQ(privbox::invoke([owned = std::make_unique<int>(4)](int n) { return *owned * n; }, 3),
            12);
}

[[gnu::const, gnu::noinline]] int pure_ring(int /*unused*/) {
  int selector = 0;
  asm("mov %%cs, %0" : "=r"(selector));
  return selector & 3;
}

TEST(Calls, APureFunctionIsNotMovedOutOfTheBox) {
  EXPECT_EQ(privbox::boxed<pure_ring>(1), wants_ring_0() ? 0 : 3);
}

TEST(Calls, NestAndGoOutside) {
  std::array<bool, 5> seen{};
  privbox::invoke([&] {
    seen[0] = privbox::boxed<where>();
    seen[1] = is_boxed();
    privbox::outside([&] {
      seen[2] = privbox::boxed<where>();
      seen[3] = is_native();
    });
    seen[4] = is_boxed();
  });
  EXPECT_EQ(std::ranges::count(seen, true), 5);
  EXPECT_EQ(privbox::outside([](int n) { return n + 1; }, 1), 2);
}

TEST(Exceptions, CrossTheEdge) {
  bool thrown_in_box = false;
  bool caught_natively = false;
  try {
    privbox::invoke([&] {
      thrown_in_box = is_boxed();
      throw std::runtime_error("from the box");
    });
  } catch (const std::runtime_error& error) {
    caught_natively = is_native();
    EXPECT_STREQ(error.what(), "from the box");
  }
  EXPECT_TRUE(thrown_in_box);
  EXPECT_TRUE(caught_natively);
}

TEST(Exceptions, ComeBackInFromOutside) {
  EXPECT_TRUE(privbox::invoke([] {
    try {
      privbox::outside([] { throw 1; });
    } catch (int) {
      return is_boxed();
    }
    return false;
  }));
}

struct Shape {
  virtual ~Shape() = default;
  virtual long corners() const = 0;
};
template <long kCorners>
struct Polygon : Shape {
  long corners() const override { return kCorners; }
};

[[gnu::noinline]] long depth(long n) {  // NOLINT(misc-no-recursion)
  return n == 0 ? 0 : hidden(depth(n - 1)) + 1;
}

[[gnu::noinline]] long pick(long n) {
  switch (n % 7) {
    case 0: return hidden(n) * 3;
    case 1: return hidden(n) + 5;
    case 2: return hidden(n) ^ 9;
    case 3: return hidden(n) >> 1;
    case 4: return hidden(n) - 8;
    case 5: return hidden(n) | 2;
    default: return 0;
  }
}

long branchy() {
  const Polygon<3> triangle;
  const Polygon<4> square;
  std::array<long, 200> values{};
  for (long n = 0; n < 200; ++n) {
    const Shape* shape = n % 3 == 0 ? static_cast<const Shape*>(&triangle) : &square;
    values[n] = pick(n) + hidden(shape)->corners() + (getppid() > 0 ? 1 : 0);
  }
  std::qsort(values.data(), values.size(), sizeof(long), [](const void* a, const void* b) {
    return static_cast<int>(*static_cast<const long*>(a) - *static_cast<const long*>(b));
  });
  return std::inner_product(values.begin() + 1, values.end(), values.begin(), depth(5000));
}

TEST(Control, IndirectBranchesReturnsAndSystemCallsStayInside) {
  const long native = branchy();
  EXPECT_EQ(privbox::boxed<branchy>(), native);
  const std::uint64_t gate_calls = privbox::stats().gate_calls;
  const auto run = [&] { EXPECT_EQ(privbox::boxed<branchy>(), native); };
  std::uint64_t fewest = side_exits_of(run);
  // Each step of a round of optimising is a side exit, and rounds then come at any time.
  for (int again = optimises_at_once() ? 100 : 0; again != 0 && fewest != 0; --again) {
    fewest = side_exits_of(run);
  }
  EXPECT_EQ(fewest, 0U);
  EXPECT_GE(privbox::stats().gate_calls - gate_calls, 200U);
}

PRIVBOX_MARKER long marked_leaf(long n) { return hidden(n) + 1; }
PRIVBOX_MARKER long marked(long n) { return hidden(marked_leaf(n)) * 2; }

TEST(Control, MarkedFunctionsAreTranslatedAtStartUp) {
  const auto call = [](long (*function)(long)) { return privbox::invoke(hidden(function), 20); };
  EXPECT_EQ(call(marked_leaf), 21);
  EXPECT_EQ(side_exits_of([&] { EXPECT_EQ(call(marked), 42); }), 0U);
}

TEST(Threads, EachHasItsOwnStateAndAllAreCounted) {
  constexpr int kThreads = 256;
  static thread_local long own = 0;
  std::vector<long> results(kThreads);
  const std::uint64_t gate_calls = privbox::stats().gate_calls;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int id = 0; id < kThreads; ++id) {
      threads.emplace_back([&, id] {
        results[id] = privbox::invoke([id] {
          for (int round = 0; round < 10; ++round) {
            own += id;
            sched_yield();
          }
          return is_boxed() ? own : -1;
        });
      });
    }
  }
  for (int id = 0; id < kThreads; ++id) EXPECT_EQ(results[id], 10 * id);
  EXPECT_GE(privbox::stats().gate_calls - gate_calls, 10U * kThreads);
}

}  // namespace
