// SPDX-License-Identifier: MIT
// Formats text without glibc, so that it serves in a signal handler and in a domain too.
#pragma once

#include <concepts>
#include <string_view>

#include "types.hpp"

namespace privbox::base {

inline constexpr char kHexDigits[] = "0123456789abcdef";

struct Hex {
  u64 value;
};

// Without the 0x.
struct BareHex {
  u64 value;
};

// A user's text, cut so that what follows it still fits.
struct Clipped {
  const char* text;
  u64 most;
};

// Appends to a buffer, keeps it ended by a NUL, and cuts off what does not fit.
class Writer {
 public:
  Writer(char* buffer, u64 size) : start_(buffer), next_(buffer), end_(buffer + size - 1) {
    *next_ = '\0';
  }

  template <u64 kSize>
  explicit Writer(char (&buffer)[kSize]) : Writer(buffer, kSize) {}

  Writer& operator<<(char letter) {
    if (next_ != end_) *next_++ = letter;
    *next_ = '\0';
    return *this;
  }

  Writer& operator<<(Clipped part) {
    for (; part.most != 0 && *part.text != '\0'; --part.most) *this << *part.text++;
    return *this;
  }

  Writer& operator<<(const char* text) { return *this << Clipped{text, ~u64{0}}; }
  Writer& operator<<(std::string_view text) { return *this << Clipped{text.data(), text.size()}; }
  Writer& operator<<(Hex number) { return (*this << "0x").digits(number.value, 16); }
  Writer& operator<<(BareHex number) { return digits(number.value, 16); }

  template <std::unsigned_integral Number>
  Writer& operator<<(Number number) {
    return digits(number, 10);
  }

  template <std::signed_integral Number>
  Writer& operator<<(Number number) {
    const auto bits = static_cast<u64>(i64{number});
    return number < 0 ? (*this << '-').digits(-bits, 10) : digits(bits, 10);
  }

  u64 size() const { return next_ - start_; }

 private:
  [[gnu::noinline]] Writer& digits(u64 number, u64 radix) {
    u64 unit = 1;
    while (number / unit >= radix) unit *= radix;
    for (; unit != 0; unit /= radix) *this << kHexDigits[number / unit % radix];
    return *this;
  }

  char* start_;
  char* next_;
  char* end_;
};

// A buffer of its own, with these parts in it.
template <u64 kSize>
class Text {
 public:
  template <class... Parts>
  explicit Text(Parts... parts) {
    Writer writer(letters_);
    size_ = (writer << ... << parts).size();
  }

  const char* data() const { return letters_; }
  u64 size() const { return size_; }

 private:
  char letters_[kSize];
  u64 size_;
};

}  // namespace privbox::base
