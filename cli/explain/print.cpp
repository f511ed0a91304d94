// SPDX-License-Identifier: MIT
#include "print.hpp"

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <set>
#include <utility>

#include "../../kernel/abi/privbox.h"
#include "../error.hpp"
#include "../text.hpp"
#include "advice.hpp"
#include "boxed_code.hpp"
#include "disassembly.hpp"

namespace privbox::cli {
namespace {

using std::setw;

// Cuts the program's own function out of the name of the library's template around it.
std::string tagged_name(const std::string& name) {
  for (const auto& [before, after] :
       {std::pair("TaggedFunction<", ">::call("), std::pair("privbox::invoke<", ">(")}) {
    const std::size_t found = name.find(before);
    if (found == std::string::npos) continue;
    const std::size_t start = found + std::strlen(before);
    return name.substr(start, name.find(after, start) - start);
  }
  return name;
}

class Printer {
 public:
  Printer(std::ostream& out, const BoxedCode& code, std::size_t top)
      : out_(out), code_(code), report_(code.report), top_(top == 0 ? SIZE_MAX : top) {}

  void print_heading() {
    out_ << printable(report_.program) << ", process " << report_.pid << ", mode " << report_.mode
         << ": " << counted(report_.gate_calls, "gate call") << ", "
         << counted(report_.side_exits, "side exit") << ", " << report_.translated_bytes
         << " bytes in the box\n";
  }

  void print_run() {
    if (report_.code.empty()) return;
    out_ << "\nBoxed code, in bytes\n    native  translated\n";
    for (const BoxedObject& object : code_.objects) print_object(object);
    print_weighings();
    print_exits(report_.exits);
  }

  void print_function(const BoxedObject& object, const BoxedFunction& boxed) {
    out_ << '\n'
         << object.file.name_of(*boxed.function) << " in " << printable(object.segment->path)
         << ": " << boxed.native_bytes << " bytes native, " << boxed.translated_bytes
         << " translated\n\n";
    print_columns(" address  native", "  offset  translated");
    uint64_t expected = boxed.instructions.front();
    for (const uint64_t pc : boxed.instructions) {
      if (pc > expected) {
        print_columns("          (" + counted(pc - expected, "byte") + " not translated)", "");
      }
      expected = pc + print_instruction(object, *boxed.function, pc);
    }
    std::vector<ExitSite> exits;
    std::ranges::copy_if(report_.exits, std::back_inserter(exits), [&](const ExitSite& exit) {
      return code_.object_at(exit.pc) == &object &&
             &object.file.function_at(exit.pc - object.segment->bias) == boxed.function;
    });
    print_exits(exits);
  }

 private:
  void print_sizes(uint64_t native, uint64_t translated) {
    out_ << setw(10) << native << setw(12) << translated << "  ";
  }

  void print_rest(std::size_t rows, const char* indent) {
    if (rows > top_) out_ << indent << "and " << rows - top_ << " more; --top 0 lists them\n";
  }

  void print_object(const BoxedObject& object) {
    if (object.functions.empty()) return;
    uint64_t native = 0;
    uint64_t translated = 0;
    for (const BoxedFunction& boxed : object.functions) {
      native += boxed.native_bytes;
      translated += boxed.translated_bytes;
    }
    print_sizes(native, translated);
    out_ << printable(object.segment->path);
    if (object.caveat != nullptr) out_ << " (no symbols: " << object.caveat << ")";
    out_ << '\n';
    for (std::size_t row = 0; row < std::min(top_, object.functions.size()); ++row) {
      const BoxedFunction& boxed = object.functions[row];
      print_sizes(boxed.native_bytes, boxed.translated_bytes);
      out_ << "  " << object.file.name_of(*boxed.function) << '\n';
    }
    print_rest(object.functions.size(), "                          ");
  }

  void print_weighings() {
    if (report_.weighings.empty()) return;
    out_ << "\nMode auto, by its estimates in microseconds\n     saved       spent\n";
    for (const Weighing& weighing : report_.weighings) {
      print_sizes(weighing.saved_ns / 1000, weighing.spent_ns / 1000);
      out_ << (weighing.rests == 0 ? "kept in the box"
                                   : "sent out " + counted(weighing.rests, "time"))
           << ": " << tagged_name(code_.describe(weighing.site)) << '\n';
    }
  }

  void print_exits(std::vector<ExitSite> exits) {
    if (exits.empty()) {
      out_ << "\nNo side exits\n";
      return;
    }
    std::ranges::sort(exits, [](const ExitSite& left, const ExitSite& right) {
      return std::tie(right.count, left.kind, left.pc) < std::tie(left.count, right.kind, right.pc);
    });
    std::map<std::string, uint64_t> totals;
    for (const ExitSite& exit : exits) totals[exit.kind] += exit.count;
    out_ << "\nSide exits";
    const char* separator = ": ";
    for (const auto& [kind, count] : totals) {
      out_ << std::exchange(separator, ", ") << count << ' ' << kind;
    }
    out_ << '\n';
    const Advice* last = nullptr;
    for (std::size_t row = 0; row < std::min(top_, exits.size()); ++row) {
      print_exit(exits[row], last);
    }
    print_rest(exits.size(), "            ");
  }

  // Neighbours with the same advice share it.
  void print_exit(const ExitSite& exit, const Advice*& last) {
    const BoxedObject* object = code_.object_at(exit.pc);
    const Disassembled instruction =
        disassemble(exit.native, exit.pc - (object != nullptr ? object->segment->bias : 0));
    const Advice& advice = advice_for(exit.kind, instruction.mnemonic);
    if (std::exchange(last, &advice) != &advice) {
      out_ << "\n  " << exit.kind << ": " << advice.reason << "\n  remedy: " << advice.remedy
           << '\n';
    }
    out_ << setw(10) << exit.count << "  " << code_.describe(exit.pc);
    if (object == nullptr) {
      out_ << " (in no object)\n";
      return;
    }
    if (!object->file.function_at(exit.pc - object->segment->bias).symbols.empty()) {
      out_ << " (" << object->file.base_name() << ")";
    }
    out_ << ": " << instruction.text << '\n';
  }

  void print_columns(const std::string& native, const std::string& translated) {
    constexpr std::size_t kWidth = 54;
    out_ << native;
    if (!translated.empty()) {
      if (native.size() > kWidth) out_ << '\n';
      out_ << std::string(native.size() > kWidth ? kWidth : kWidth - native.size(), ' ')
           << translated;
    }
    out_ << '\n';
  }

  static std::string cell(uint64_t address, const std::string& text) {
    return (std::ostringstream() << setw(8) << std::hex << address << "  " << text).str();
  }

  // Returns the native instruction's length.
  std::size_t print_instruction(const BoxedObject& object, const Function& function, uint64_t pc) {
    const Translation& translation = report_.code.at(pc);
    const uint64_t address = pc - object.segment->bias;
    Disassembled native = disassemble(translation.native, address);
    if (native.target && &object.file.function_at(*native.target) != &function) {
      native.text += " <" + object.file.describe(*native.target) + ">";
    }
    std::string left = cell(address, native.text);
    if (translation.translated.empty()) print_columns(left, "");
    std::string_view bytes = translation.translated;
    for (uint64_t offset = translation.offset; !bytes.empty();) {
      Disassembled boxed = disassemble(bytes, offset);
      if (boxed.target == PRIVBOX_GATE) boxed.text += " <gate>";
      if (boxed.target == PRIVBOX_LEAVE) boxed.text += " <leave>";
      print_columns(std::exchange(left, ""), cell(offset, boxed.text));
      if (boxed.length == 0) break;
      offset += boxed.length;
      bytes.remove_prefix(boxed.length);
    }
    return native.length;
  }

  std::ostream& out_;
  const BoxedCode& code_;
  const ProcessReport& report_;
  std::size_t top_;
};

[[noreturn]] void refuse_name(const std::string& name, const std::set<std::string>& similar) {
  constexpr int kSuggestions = 5;
  std::string message = "no boxed function is named \"" + printable(name) + "\".\n  ";
  message += "It never ran in the box, or was inlined or stripped. --top 0 lists what was boxed.";
  int shown = 0;
  for (const std::string& candidate : similar) {
    if (++shown <= kSuggestions) message += "\n  Similar: " + candidate;
  }
  throw Error(kFailure, message);
}

}  // namespace

void print_explanation(std::ostream& out, const std::vector<ProcessReport>& reports,
                       const View& view) {
  std::set<std::string> similar;
  bool printed = false;
  for (const ProcessReport& report : reports) {
    const BoxedCode code(report);
    Printer printer(out, code, view.top);
    bool introduced = false;
    const auto introduce = [&] {
      if (std::exchange(introduced, true)) return;
      if (std::exchange(printed, true)) out << '\n';
      printer.print_heading();
    };
    if (view.function.empty()) {
      introduce();
      printer.print_run();
      continue;
    }
    for (const BoxedObject& object : code.objects) {
      for (const BoxedFunction& boxed : object.functions) {
        if (object.file.is_named(*boxed.function, view.function)) {
          introduce();
          printer.print_function(object, boxed);
        } else if (const std::string name = object.file.name_of(*boxed.function);
                   name.find(view.function) != std::string::npos) {
          similar.insert(name);
        }
      }
    }
  }
  if (!printed) refuse_name(view.function, similar);
}

}  // namespace privbox::cli
