// SPDX-License-Identifier: MIT
// The beginning and the end of a process: chooses the mode, translates what is tagged, and reports.
#pragma once

#include <cpuid.h>

#include "../../../base/box_and_domains.hpp"
#include "../../../base/stats_line.hpp"
#include "../report/report.hpp"
#include "../signals/core_dumps.hpp"
#include "for_monitor.hpp"
#include "redirect.hpp"
#include "sanitizers.hpp"

namespace privbox::jit {

// Calls and returns in a box would not match it.
inline Failure shadow_stack_failure() {
  return fail(EOPNOTSUPP, "this process has a shadow stack");
}

inline Failure check_processor() {
  std::array<unsigned, 4> basic{};
  std::array<unsigned, 4> extended{};
  __get_cpuid(1, &basic[0], &basic[1], &basic[2], &basic[3]);
  __get_cpuid_count(7, 0, &extended[0], &extended[1], &extended[2], &extended[3]);
  if ((basic[2] & bit_OSXSAVE) == 0 || (extended[1] & bit_BMI2) == 0) {
    return fail(EOPNOTSUPP, "this CPU lacks BMI2 or XSAVE");
  }
  cpu_has_transactions = (extended[1] & (bit_HLE | bit_RTM)) != 0;
  return has_shadow_stack() ? shadow_stack_failure() : Failure{};
}

// All members run natively.
class Process {
 public:
  static Process& get() {
    [[maybe_unused]] static const bool started = (instance().start(), true);
    return instance();
  }

  static void finish_if_started() { instance().finish(); }

  Mode mode() const {
    const Runtime* runtime = Runtime::get();
    return runtime != nullptr && !runtime->is_stopped() ? runtime->box().mode() : Mode::off;
  }

  bool is_required() const { return requested_ == Mode::kernel || requested_ == Mode::user; }

  // Translates `function` and what it calls. To run natively is a failure only if a mode was named.
  Failure prepare(u64 function) {
    const Timer timer(*this);
    Failure failure = unavailable_;
    if (Runtime* runtime = Runtime::get()) {
      bool is_code = true;
      failure = runtime->with_box([&](Box& box) {
        // A child would make its box at its first entry, by when a daemon's filter may forbid that.
        if (Failure refused = box.attach()) return refused;
        is_code = !box.code().code_at(function).empty();
        return is_code ? box.translate(function, Box::kEager) : Failure{};
      });
      if (!is_code) {
        complain("cannot box ", Hex{function},
                 ": no loaded object has code there.\n  Pass a function.");
        return fail(EINVAL, "not a function");
      }
    }
    return is_required() ? explain(failure) : Failure{};
  }

  // Modes `kernel` and `user` never fall back: a program that is about to run a box ends instead.
  void require_box() {
    if (is_required() && explain(unavailable_)) end_process(1);
  }

  Stats statistics() const {
    Runtime* runtime = Runtime::get();
    if (runtime == nullptr) return {};
    Stats stats = runtime->statistics();
    stats.startup_us = startup_us_;
    return stats;
  }

  // Writes the images in load order. Returns 0, or -errno.
  static int write_images(int fd) {
    Runtime* runtime = Runtime::get();
    if (runtime == nullptr) return -ENODATA;
    return -runtime->inspect([fd](const Box& box, const ExitLog&) {
      return box.twin()
          .for_each_image([fd](const Image& image) {
            return Failure{static_cast<int>(-write_all(fd, &image.header(), image.size()))};
          })
          .code;
    });
  }

  // Async-signal-safe, and may run in the child of a vfork, which shares this memory.
  void finish() {
    if (!is_reporting()) return;
    const i64 pid = system_call(SYS_getpid);
    if (finished_by_.exchange(pid) == pid) return;
    stats_line.write(pid);
    if (report_file_.is_open()) write_report(pid);
    if (!image_file_.is_open() || pid != first_pid_) return;
    if (Runtime::get() != nullptr) return image_file_.replace(write_images);
    complain("cannot write PRIVBOX_IMAGE: nothing was boxed; set PRIVBOX_MODE=user.");
  }

 private:
  class Timer {
   public:
    explicit Timer(Process& process) : process_(process) {}
    Timer(const Timer&) = delete;
    ~Timer() {
      process_.startup_us_ += round_up(nanoseconds(CLOCK_MONOTONIC) - start_, 1000) / 1000;
    }

   private:
    Process& process_;
    i64 start_ = nanoseconds(CLOCK_MONOTONIC);
  };

  static Process& instance() {
    constinit static Process process;
    return process;
  }

  bool is_reporting() const {
    return stats_line.is_wanted() || image_file_.is_open() || report_file_.is_open();
  }

  void at_exit() {
    finish();
    if (const Runtime* runtime = Runtime::get()) runtime->finish_perf_map();
  }

  void start() {
    const Timer timer(*this);
    const int saved_errno = errno;
    requested_ = requested_mode();
    refuse_bad_settings();
    first_pid_ = getpid();
    stats_line.open();
    stats_line.box = [](i64 pid) { return instance().figures(pid); };
    open_image_file();
    report_file_.open("PRIVBOX_REPORT", O_APPEND);
    roll.open();
    std::atexit([] { run_natively([] { get().at_exit(); }); });
    if (requested_ != Mode::off) start_runtime();
    errno = saved_errno;
  }

  // Also where there is no box, so that a mistake shows before the program moves to one.
  static void refuse_bad_settings() {
    requested_tuning();
    PerfMap::is_wanted();
    switch_setting("PRIVBOX_VERBOSE", false);
  }

  // A program that a child runs inherits the variable, and finds the file claimed.
  void open_image_file() {
    image_file_.open("PRIVBOX_IMAGE", 0);
    if (!image_file_.is_open()) return;
    if (!image_file_.claim()) return image_file_.close();
    image_file_.replace([](int) { return 0; });
  }

  void start_runtime() {
    // A service's log is no place for a notice at every start; a developer's terminal is.
    const bool verbose = switch_setting("PRIVBOX_VERBOSE", isatty(2) != 0);
    const Mode mode = requested_ == Mode::user ? Mode::user : Mode::kernel;
    if (mode == Mode::kernel) unavailable_ = kernel::check_support();
    if (!unavailable_) unavailable_ = check_processor();
    if (!unavailable_) unavailable_ = check_sanitizers();
    if (!unavailable_) {
      unavailable_ = Runtime::start(mode, verbose || is_required(), is_reporting());
    }
    if (!unavailable_) {
      prepare_signals();
      // A process with domains dumps no core, and its handlers are the monitor's.
      if (!has_domains()) prepare_core_dumps(first_pid_);
      box_services = &for_monitor::kServices;
    } else if (verbose && !is_required()) {
      complain("cannot box ", program_invocation_name, ": ", unavailable_.reason.data(),
               ".\n  Running it natively. ", kAskDoctor);
    }
  }

  const Failure& explain(const Failure& failure) {
    if (failure && !explained_.exchange(true)) {
      complain("cannot box ", program_invocation_name, " in mode ", name_of(requested_), ": ",
               failure.reason.data(), ".\n  ", kAskDoctor, " PRIVBOX_MODE=auto runs it natively.");
    }
    return failure;
  }

  BoxFigures figures(i64 pid) const {
    Stats own = statistics();
    const Runtime* runtime = Runtime::get();
    if (runtime != nullptr && pid != runtime->owner_pid()) own = {};
    if (pid != first_pid_) own.startup_us = 0;
    return {name_of(runtime != nullptr ? runtime->box().mode() : Mode::off), own.gate_calls,
            own.side_exits, own.translated_bytes, own.startup_us};
  }

  void write_report(i64 pid) const try {
    Runtime* runtime = Runtime::get();
    if (runtime == nullptr || pid != runtime->owner_pid()) return;
    const Stats stats = statistics();
    runtime->inspect([&](const Box& box, const ExitLog& exits) {
      Report(box, exits, runtime->accounts(), stats, pid).append_to(report_file_);
    });
  } catch (const std::bad_alloc&) {
    complain("cannot write PRIVBOX_REPORT: out of memory.");
  }

  static constexpr const char* kAskDoctor = "`privbox doctor` says what is missing.";

  Mode requested_ = Mode::off;
  Failure unavailable_;
  ReportFile image_file_;
  ReportFile report_file_;
  i64 first_pid_ = 0;
  std::atomic<i64> finished_by_ = 0;
  std::atomic<u64> startup_us_ = 0;
  std::atomic<bool> explained_ = false;
};

}  // namespace privbox::jit
