// SPDX-License-Identifier: MIT
#include "workloads.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>
#include <stdexcept>

namespace {

volatile int seven = 7;

std::string formatting() {
  std::array<char, 256> text{};
  std::snprintf(text.data(), text.size(), "%08x %-6s %.9g %Lf %c %ld", seven * 999, "ab",
                std::strtod("2.5e-3", nullptr), seven / 4.0L, std::toupper('a' + seven),
                std::strtol("-0x7f", nullptr, 0));
  std::ostringstream stream;
  stream << text.data() << ' ' << std::exp(seven) << ' ' << std::pow(seven, 0.3) << ' '
         << std::sin(seven);
  return stream.str();
}

std::string containers() {
  std::vector<unsigned> numbers(300000);
  unsigned state = seven;
  for (unsigned& number : numbers) number = state = state * 1664525 + 1013904223;
  std::memmove(numbers.data() + seven, numbers.data(), (numbers.size() - seven) * sizeof state);
  std::vector<unsigned> last(numbers);
  last.erase(last.begin(), last.end() - 500);
  std::qsort(last.data(), last.size(), sizeof state,
             [](const void* left, const void* right) { return std::memcmp(left, right, 4); });
  std::map<std::string, unsigned> groups;
  for (const unsigned number : last) groups[std::to_string(number % 11)] ^= number;
  std::string text = std::to_string(last.front());
  for (const auto& [name, value] : groups) text += name + "=" + std::to_string(value);
  return text;
}

struct Shape {
  virtual ~Shape() = default;
  virtual int sides() const { return 0; }
  int one() const { return 1; }
  int two() const { return 2; }
};

struct Square : Shape {
  int sides() const override { return 4; }
};

std::string code_pointers() {
  static int (Shape::*volatile members[])() const = {&Shape::sides, &Shape::one, &Shape::two};
  static std::string (*volatile stored)() = formatting;
  static void* const labels[] = {&&even, &&odd};
  const Square square;
  const Shape* volatile shape = &square;
  std::string text = stored == formatting ? "same" : "different";
  for (int (Shape::*member)() const : members) text += std::to_string((shape->*member)());
  for (int value = 0; value <= seven; ++value) {
    switch (value) {
      case 0: text += 'a'; break;
      case 1: text.pop_back(); break;
      case 2: text += "cc"; break;
      case 3: text.insert(0, "d"); break;
      case 4: text[1] = 'e'; break;
      case 5: text.append(3, 'f'); break;
      default: text += '?';
    }
  }
  goto* labels[seven % 2];
even:
  text += "even";
odd:
  return text;
}

[[gnu::noinline]] void descend(std::string& trace, int depth) {  // NOLINT(misc-no-recursion)
  struct Marker {
    std::string& trace;
    int depth;
    ~Marker() { trace += std::to_string(depth); }
  } marker{trace, depth};
  if (depth == 0) return void(trace.at(trace.size() + seven - 7));
  try {
    descend(trace, depth - 1);
  } catch (const std::out_of_range&) {
    if (depth == 3) throw std::runtime_error("changed");
    throw;
  }
}

std::string unwinding() {
  static std::jmp_buf place;
  if (setjmp(place) == 0) std::longjmp(place, 1);
  std::string trace;
  try {
    descend(trace, seven);
  } catch (const std::exception& error) {
    trace += error.what();
  }
  return trace;
}

std::string string_instructions() {
  std::array<char, 48> text{};
  std::array<long, 4> left{};
  asm volatile(
      "mov %[text], %%rdi; mov $0x6867666564636261, %%rax; mov $2, %%ecx\n"
      "cmp %%eax, %%eax; rep stosq; rep stosb; stosw; sete (%[left])\n"
      "lea 3(%[text]), %%rsi; mov $5, %%ecx; rep movsl; movsb; lodsb; stosb\n"
      "mov %[text], %%rdi; mov $'f', %%al; mov $40, %%ecx; repne scasb; mov %%rcx, 8(%[left])\n"
      "mov %[text], %%rsi; lea 8(%[text]), %%rdi; mov $30, %%ecx; repe cmpsb\n"
      "seta 16(%[left]); mov %%rcx, 24(%[left])"
      :
      : [text] "r"(text.data()), [left] "d"(left.data())
      : "rax", "rcx", "rsi", "rdi", "memory");
  std::string result = text.data();
  for (const long value : left) result += " " + std::to_string(value);
  return result;
}

std::string label_distance() {
  long arrived = 0;
  asm volatile(
      "lea 2f(%%rip), %%rax; lea 1f(%%rip), %%rax; add $2f - 1f, %%rax; jmp *%%rax\n"
      "1: add $1000, %0; 2: inc %0"
      : "+c"(arrived)
      :
      : "rax", "cc");
  return std::to_string(arrived);
}

thread_local long thread_cells[3] = {11, 22, 33};

// What hand-written assembly does and the ABI does not promise.
std::string odd_assembly() {
  std::array<long, 8> out{};
  asm volatile(
      "lea -128(%%rsp), %%rsp\n"
      "mov $5, %%r11d; stc; call 1f; mov %%r11, (%[out]); setc 8(%[out]); jmp 2f\n"
      "1: adc $1, %%r11; stc; ret\n"
      "2: lea 3f(%%rip), %%rax; xor %%ecx, %%ecx; jmp *%%rax\n"
      "3: setz 16(%[out])\n"
      "push $-9; push (%%rsp); push %%rsp; pop %%rsp; pop 24(%[out]); pop %%rax\n"
      "mov $4, %%ecx; 4: inc %%r11; loop 4b; jrcxz 5f; dec %%r11; 5: mov %%r11, 32(%[out])\n"
      "mov %[cells], %%rax; sub %%fs:0, %%rax; inc %%ecx\n"
      "mov %%fs:8(%%rax,%%rcx,8), %%r11; mov %%r11, 40(%[out])\n"
      "push %%fs:(%%rax); pop 48(%[out]); mov %%fs:8(%%rax), %%ch; mov %%rcx, 56(%[out])\n"
      "lea 128(%%rsp), %%rsp"
      :
      : [out] "S"(out.data()), [cells] "D"(thread_cells)
      : "rax", "rcx", "r11", "memory");
  std::string result;
  for (const long value : out) result += std::to_string(value) + " ";
  return result;
}

}  // namespace

const std::vector<Workload>& workloads() {
  static const std::vector<Workload> all = {{"formatting", formatting},
                                            {"containers", containers},
                                            {"code pointers", code_pointers},
                                            {"unwinding", unwinding},
                                            {"string instructions", string_instructions},
                                            {"label distance", label_distance},
                                            {"odd assembly", odd_assembly}};
  return all;
}
