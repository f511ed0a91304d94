// SPDX-License-Identifier: MIT
// Fuzzes the translator. Whatever the bytes, it must produce images that the verifier accepts.
#include "../../../jit/translate/translator.hpp"

#include <cstdio>
#include <privbox/verify.hpp>

namespace {

using namespace privbox::jit;

// The input is all the memory there is: code, constants and jump tables alike.
class Buffer final : public CodeSource {
 public:
  explicit Buffer(Range range) : range_(range) {}
  Range code_at(u64 pc) override { return range_.contains(pc) ? range_ : Range{}; }
  bool is_readable(u64 address, u64 size) override { return range_.contains(address, size); }
  bool is_constant(u64 address, u64 size) override {
    return is_readable(address, size) && address % 2 == 0;
  }
  u64 guess_target(u64 /*pc*/, u64 slot) override { return range_.contains(slot) ? slot : 0; }
  bool may_link(u64 /*from*/, u64 to) override { return range_.contains(to); }
  bool is_fatal(u64 /*function*/) override { return false; }

 private:
  Range range_;
};

void load(privbox::Verifier& verifier, const Image& image) {
  if (const auto rejection =
          verifier.add_image({reinterpret_cast<const u8*>(&image.header()), image.size()})) {
    std::fprintf(stderr, "%s\n", rejection->message().c_str());
    std::abort();
  }
}

void load(privbox::Verifier& verifier, const std::optional<Image>& image) {
  if (!image) {
    std::fputs("the translator could not encode its output\n", stderr);
    std::abort();
  }
  load(verifier, *image);
}

// The code is never run, so its bytes stand for the counts too.
void invent_profile(const Profile& profile, u8 salt) {
  profile.for_each_block([salt](u64 pc, const Profile::Block& block) {
    const u8 noise = peek<u8>(pc) * 37 + salt;
    *pointer_to<u64>(block.counter) = noise % 4 == 0 ? 0 : noise * noise;
  });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const auto start = reinterpret_cast<u64>(data);
  const uint8_t choices = data[size - 1];
  Buffer buffer({start, start + size});
  Translator translator(buffer, -64);
  translator.options.flags_cross_calls = (choices & 0x80) == 0;
  privbox::Verifier verifier;
  load(verifier, translator.first_image());
  // A second root makes an image that builds on the first.
  for (const u64 root : {start, start + choices % size}) {
    if (!translator.has_entry(root)) load(verifier, translator.translate(root));
    invent_profile(translator.profile(), choices + (root - start));
    if (!translator.profile().promote(1)) continue;
    translator.begin_optimising(root);
    while (!translator.optimise_some(1 + choices % 32)) continue;
    load(verifier, translator.finish_optimising());
    translator.redirect_loops();
  }
  return 0;
}
