// SPDX-License-Identifier: MIT
#include "loops.hpp"

#include <algorithm>
#include <fstream>

#include "../fields.hpp"
#include "../symbols.hpp"

namespace privbox::cli {
namespace {

using Stack = std::vector<std::string>;

// A loop is the innermost function that most of a thread's calls are made under.
constexpr double kMost = 0.9;

struct Thread {
  Loop totals;
  std::map<Stack, uint64_t> calls_by_stack;
};

class Threads {
 public:
  void add(Fields fields) {
    const uint64_t id = fields.decimal();
    const uint64_t calls = fields.decimal();
    const uint64_t cpu_ns = fields.decimal();
    const uint64_t user_ns = fields.decimal();
    const uint64_t waits = fields.decimal();
    const uint64_t ready = fields.decimal();
    const bool is_transfer = fields.decimal() != 0;
    std::string site(fields.word());
    Stack stack;
    while (!fields.empty()) {
      const std::string path = fields.bytes();
      const ObjectFile& file = files_.try_emplace(path, path).first->second;
      stack.push_back(file.name_of(file.function_at(fields.hex())));
    }
    if (!stack.empty()) site += " from " + stack.front();
    std::ranges::reverse(stack);
    Thread& thread = by_id[id];
    thread.totals.calls += calls;
    thread.totals.cpu_ns += cpu_ns;
    thread.totals.user_ns += user_ns;
    thread.totals.waits += waits;
    thread.totals.ready += ready;
    thread.totals.transfers += is_transfer ? calls : 0;
    thread.totals.calls_by_site[site] += calls;
    thread.calls_by_stack[stack] += calls;
  }

  std::map<uint64_t, Thread> by_id;

 private:
  std::map<std::string, ObjectFile> files_;
};

Stack loop_of(const Thread& thread) {
  for (Stack common;;) {
    std::map<std::string, uint64_t> callees;
    for (const auto& [stack, calls] : thread.calls_by_stack) {
      if (stack.size() > common.size() && std::equal(common.begin(), common.end(), stack.begin())) {
        callees[stack[common.size()]] += calls;
      }
    }
    const auto most = std::ranges::find_if(
        callees, [&](const auto& callee) { return callee.second >= kMost * thread.totals.calls; });
    if (most == callees.end()) return common;
    common.push_back(most->first);
  }
}

}  // namespace

std::vector<Loop> find_loops(const std::string& samples_path) {
  Threads threads;
  std::ifstream file(samples_path);
  // A process that outlives the command may be in the middle of the last line.
  for (std::string line; std::getline(file, line) && !file.eof();) threads.add(Fields(line));

  std::map<Stack, Loop> by_stack;
  for (const auto& [id, thread] : threads.by_id) {
    const Stack stack = loop_of(thread);
    Loop& loop = by_stack[stack];
    loop.stack = stack;
    ++loop.threads;
    loop.calls += thread.totals.calls;
    loop.cpu_ns += thread.totals.cpu_ns;
    loop.user_ns += std::min(thread.totals.user_ns, thread.totals.cpu_ns);
    loop.waits += thread.totals.waits;
    loop.ready += thread.totals.ready;
    loop.transfers += thread.totals.transfers;
    for (const auto& [site, calls] : thread.totals.calls_by_site) loop.calls_by_site[site] += calls;
  }
  std::vector<Loop> loops;
  loops.reserve(by_stack.size());
  for (auto& [stack, loop] : by_stack) loops.push_back(std::move(loop));
  std::ranges::stable_sort(loops, std::greater(), &Loop::calls);
  return loops;
}

}  // namespace privbox::cli
