// SPDX-License-Identifier: MIT
// Shared libraries in a domain.
#include <dlfcn.h>

#include <set>
#include <thread>

#include "support.hpp"

namespace {

using Libraries = DomainTest;

domain with_plugin(const domain::Options& options = {}) {
  domain one = make(options);
  one.load(PLUGIN).value();
  return one;
}

TEST_F(Libraries, AreConfinedFromTheirConstructorOn) {
  EXPECT_EQ(*(*with_plugin().gate<int()>("constructor_was_confined"))(), 1);
}

TEST_F(Libraries, HaveAWholeCLibrary) {
  const domain one = with_plugin();
  const auto shout = *one.gate<char*(const char*, double)>("shout");
  char* text = *shout(text_in(one, "hello"), 2.5);
  EXPECT_STREQ(text, "HELLO 2.5");
  EXPECT_EQ(signal_of(make().call([text] { return *text; })), SIGSEGV);
  EXPECT_TRUE((*one.gate<void(void*)>("free"))(text));
  EXPECT_NEAR(*(*one.gate<long()>("seconds"))(), time(nullptr), 600);
  EXPECT_EQ(*one.call([] { return close(0) < 0 ? errno : 0; }), EBADF);
}

TEST_F(Libraries, HaveThreadVariables) {
  const domain one = with_plugin();
  const auto count = *one.gate<int()>("count");
  EXPECT_EQ(*count(), 41);
  std::thread([&] { EXPECT_EQ(*count(), 41); }).join();
  EXPECT_EQ(*count(), 42);
  EXPECT_EQ(*(*with_plugin().gate<int()>("count"))(), 41);
}

TEST_F(Libraries, EndTheVariablesOfAThreadThatIsGone) {
  const domain one = with_plugin();
  const auto count = *one.gate<int()>("count");
  const auto set_value = *one.gate<int()>("set_value");
  const auto self = *one.gate<pthread_t()>("pthread_self");
  std::set<pthread_t> records;
  for (int round = 0; round < 5; ++round) {
    std::thread([&] {
      EXPECT_EQ(*count(), 41);
      EXPECT_EQ(*set_value(), round);
      records.insert(*self());
    }).join();
  }
  EXPECT_EQ(records.size(), 1U) << "the C library did not get its memory back";
}

TEST_F(Libraries, StartThreadsThatAreFilteredToo) {
  domain one = with_plugin();
  one.filter(SYS_getppid, [](auto&) -> long { return std::stol("1000"); }).value();
  EXPECT_EQ(*(*one.gate<long(int)>("in_threads"))(8), 8 * 1041);
}

TEST_F(Libraries, AreStoppedWithTheirThreads) {
  auto one = std::make_unique<domain>(with_plugin());
  const auto start = *one->gate<int(void*)>("start_thread");
  EXPECT_EQ(*start(nullptr), 0);
  one.reset();
  EXPECT_FALSE(start(nullptr));
}

TEST_F(Libraries, EndWhenAThreadOfTheirsFaults) {
  const domain one = with_plugin();
  int host = 0;
  static_cast<void>((*one.gate<int(void*)>("start_thread"))(&host));
  const auto waited = one.call([] {
    for (;;) system_call(SYS_pause);
  });
  EXPECT_EQ(waited.error().cause, domain::Cause::ended);
  EXPECT_EQ(host, 0);
}

TEST_F(Libraries, ThatAbortFailTheCall) {
  EXPECT_EQ(signal_of((*with_plugin().gate<void()>("abort"))()), SIGABRT);
}

TEST_F(Libraries, HandleTheirOwnFaults) {
  const domain one = with_plugin();
  const auto probe = *one.gate<int(const char*)>("probe");
  const char secret = 's';
  EXPECT_EQ(*probe(&secret), -1);
  EXPECT_EQ(*probe(text_in(one, "a")), 'a');
}

TEST_F(Libraries, GetSignalsThatCameWhileTheHostRan) {
  const domain one = with_plugin({.owned_signals = {SIGUSR2}});
  const auto caught = *one.gate<int()>("caught_so_far");
  ASSERT_EQ(*(*one.gate<int(int)>("catch_signal"))(SIGUSR2), 0);
  raise(SIGUSR2);
  EXPECT_EQ(*caught(), SIGUSR2);
  std::thread([] { raise(SIGUSR2); }).join();
  EXPECT_EQ(*caught(), 2 * SIGUSR2);
}

TEST_F(Libraries, WriteInTheirFolder) {
  const Folder folder;
  const domain one = with_plugin({.folder = folder.path()});
  EXPECT_EQ(*(*one.gate<int(const char*, const char*)>("save"))("/note", "kept"), 0);
  EXPECT_EQ(read_file(folder / "note"), "kept");
}

TEST_F(Libraries, OfANestedDomainAreTheSystems) {
  const auto nest = [] {
    const domain child = make();
    return child.load("libm.so.6") && !child.load(PLUGIN) ? *(*child.gate<int(int)>("abs"))(-3) : 0;
  };
  EXPECT_EQ(*make().call(nest), 3);
}

TEST_F(Libraries, SayWhatIsMissing) {
  const domain one = make();
  EXPECT_STREQ(one.gate<int()>("count").error().what(),
               "cannot find count: no library has been loaded");
  EXPECT_NE(std::strstr(one.load("libnothing.so").error().what(), "No such file"), nullptr);
  EXPECT_NE(std::strstr(one.gate<int()>("nothing").error().what(), "undefined symbol"), nullptr);
  EXPECT_EQ(one.load(std::string(2000, 'x').c_str()).error().cause, domain::Cause::invalid);
}

// Debian's has the bytes of WRPKRU across two instructions of SM3.
TEST_F(Libraries, WithAccidentalSequencesStillCompute) {
  const domain one = make();
  if (!one.load("libnettle.so.8")) GTEST_SKIP() << "libnettle8 is not installed";
  auto* state = one.allocate(256);
  auto* digest = one.allocate<unsigned char>(32);
  (*one.gate<void(void*)>("nettle_sm3_init"))(state).value();
  (*one.gate<void(void*, size_t, const char*)>("nettle_sm3_update"))(state, 3, "abc").value();
  (*one.gate<void(void*, size_t, void*)>("nettle_sm3_digest"))(state, 32, digest).value();
  EXPECT_EQ(std::memcmp(digest, "\x66\xc7\xf0\xf4\x62\xee\xed\xd9", 8), 0);
}

TEST_F(Libraries, WithThoseBytesInATableAreRefusedAndNeverChanged) {
  for (int place = 0; place < 4; ++place) {
    const auto path = std::filesystem::path(PLUGIN).replace_filename("libdomain_among_code_" +
                                                                     std::to_string(place) + ".so");
    ASSERT_TRUE(exists(path));
    const domain one = make();
    void* in_host = dlopen(path.c_str(), RTLD_NOW);
    EXPECT_EQ(in_host != nullptr, place == 0) << place;
    const auto loaded = one.load(path.c_str());
    ASSERT_EQ(static_cast<bool>(loaded), place == 0) << place;
    if (place != 0) {
      EXPECT_NE(std::strstr(loaded.error().what(), "could change protection keys"), nullptr);
      continue;
    }
    EXPECT_EQ(*(*one.gate<int()>("value"))() >> 8, 0x2aef01);
    dlclose(in_host);
  }
}

TEST_F(Libraries, StillLoadInTheHost) {
  void* library = dlopen(PLUGIN, RTLD_LAZY);
  ASSERT_NE(library, nullptr) << dlerror();
  char* text = reinterpret_cast<char* (*)(const char*, double)>(dlsym(library, "shout"))("a", 1.5);
  EXPECT_STREQ(text, "A 1.5");
  std::free(text);
  dlclose(library);
}

}  // namespace
