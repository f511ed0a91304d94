// SPDX-License-Identifier: MIT
// Calls out of a domain.
#include <csetjmp>
#include <thread>

#include "support.hpp"

namespace {

using Callbacks = DomainTest;

TEST_F(Callbacks, LetALibrarySortByWhatOnlyTheHostKnows) {
  domain one = make();
  one.load(PLUGIN).value();
  const std::vector<std::string> names = {"pear", "apple", "quince", "fig"};
  using Compare = int (*)(const int*, const int*);
  const Compare compare = *one.callback<Compare>([&](auto a, domain::Foreign<const int> b) {
    return names.at(*a.at(0)).compare(names.at(*b.at(0)));
  });
  int* order = new (one.allocate<int>(4)) int[4]{0, 1, 2, 3};
  (*one.gate<void(int*, size_t, size_t, Compare)>("qsort"))(order, 4, sizeof(int), compare).value();
  EXPECT_EQ(std::vector(order, order + 4), (std::vector{1, 3, 0, 2}));
}

TEST_F(Callbacks, CarryEveryKindOfArgument) {
  struct Pair {
    double first;
    long second;
  };
  using Many = Pair(char, short, int, long, float, bool, const char*, Pair, int, int, int, double);
  domain one = make();
  one.load(PLUGIN).value();
  Many* many = *one.callback<Many>([](char a, short b, int c, long d, float e, bool f, auto g,
                                      Pair h, int i, int j, int k, double l) {
    char text[6];
    EXPECT_TRUE(g.read_text(text, sizeof text));
    EXPECT_STREQ(text, "seven");
    EXPECT_EQ(std::tuple(a, b, c, d, e, f, h.first, h.second, i, j),
              std::tuple(1, -2, 3, 4, 5.5, true, 8.5, 8, 9, 10));
    return Pair{l, k};
  });
  EXPECT_EQ(*(*one.gate<double(Many*)>("call_with_many"))(many), 23.5);
  const auto truth = *one.callback<int(bool)>([](bool value) { return static_cast<int>(value); });
  EXPECT_EQ(*one.call(privbox::base::pointer_to<int(char)>(reinterpret_cast<long>(truth)), 2), 1);
}

TEST_F(Callbacks, GetPointersThatReachOnlyWhatTheDomainCan) {
  domain one = make();
  const auto first_letter = *one.callback<char(char**)>([](auto list) {
    char text[8];
    const auto first = list.at(0);
    return first && first->read_text(text, sizeof text) && first->write("!", 1) ? text[0] : '-';
  });
  char secret[] = "secret";
  char* in_host = secret;
  char** list = one.allocate<char*>();
  EXPECT_EQ(*one.call(first_letter, &in_host), '-');
  *list = secret;
  EXPECT_EQ(*one.call(first_letter, list), '-');
  *list = const_cast<char*>(text_in(one, "too long"));
  EXPECT_EQ(*one.call(first_letter, list), '-');
  // Its last byte is the last that the domain can read.
  const domain::Shared page = *domain::Shared::create(4096);
  one.share(page, domain::Access::write).value();
  *list = std::strcpy(static_cast<char*>(page.data()) + 4093, "ok");
  EXPECT_EQ(*one.call(first_letter, list), 'o');
  EXPECT_STREQ(*list, "!k");
  EXPECT_STREQ(secret, "secret");
}

TEST_F(Callbacks, AreOnlyForTheDomainThatGotThem) {
  domain one = make();
  int calls = 0;
  const auto count = *one.callback<int()>([&] { return ++calls; });
  const auto from_child = [count] { return signal_of(make().call(count)); };
  EXPECT_EQ(signal_of(make().call(count)), SIGABRT);
  EXPECT_EQ(*one.call(from_child), SIGABRT);
  EXPECT_EQ(*one.call(count), 1);
  one = make();
  EXPECT_EQ(signal_of(make().call(count)), SIGABRT);
  EXPECT_EQ(calls, 1);
  EXPECT_DEATH(count(), "only its domain can call a callback");
}

TEST_F(Callbacks, OfOneTypeStayApartUntilTheyRunOut) {
  domain one = make();
  const auto add = [&](int number) { return one.callback<int()>([number] { return number; }); };
  std::vector<int (*)()> all(16);
  for (int number = 0; number < 16; ++number) all[number] = *add(number);
  for (int number = 0; number < 16; ++number) EXPECT_EQ(*one.call(all[number]), number);
  EXPECT_EQ(add(16).error().cause, domain::Cause::out_of_memory);
}

TEST_F(Callbacks, CanCallInAgainButNotForEver) {
  domain one = make();
  int (*down)(int) = nullptr;
  down = *one.callback<int(int)>(
      [&](int left) { return left == 0 ? 0 : one.call(down, left - 1).value_or(-100000) + 1; });
  EXPECT_EQ(*one.call(down, 20), 20);
  EXPECT_LT(*one.call(down, 100000), 0);
  std::thread([&] { EXPECT_EQ(*one.call(down, 3), 3); }).join();
}

TEST_F(Callbacks, ThatThrowOrJumpEndTheCall) {
  domain one = make();
  static jmp_buf out;
  int* went_on = new (one.allocate<int>()) int(0);
  const auto run = [went_on](void (*callback)()) { callback(), *went_on = 1; };
  const auto failed = one.call(run, *one.callback<void()>([] { throw 1; }));
  EXPECT_EQ(signal_of(failed), SIGABRT);
  EXPECT_NE(std::strstr(failed.error().what(), "at the callback"), nullptr);
  const auto jump = *one.callback<void()>([] { longjmp(out, 1); });
  if (setjmp(out) == 0) static_cast<void>(one.call(run, jump));
  EXPECT_EQ(*went_on, 0);
  EXPECT_EQ(*one.call([] { return 1; }), 1);
}

TEST_F(Callbacks, OfANestedDomainRunWithItsParentsRights) {
  int host = 1;
  const auto nest = [host = &host] {
    domain child = make();
    int own = 5;
    const auto read = *child.callback<int(bool)>([&](bool far) { return far ? *host : own; });
    return *child.call(read, false) + signal_of(child.call(read, true));
  };
  EXPECT_EQ(*make().call(nest), 5 + SIGABRT);
}

}  // namespace
