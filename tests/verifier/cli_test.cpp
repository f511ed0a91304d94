// SPDX-License-Identifier: MIT
// The privbox program as a user runs it, and its reports on machines that are made up.
#include <gtest/gtest.h>

#include "../../cli/doctor_json.hpp"
#include "../../cli/doctor_report.hpp"
#include "../../cli/status_report.hpp"
#include "harness.hpp"

#define EXPECT_HAS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

namespace privbox::testing {
namespace {

Finished privbox(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), PRIVBOX_PROGRAM);
  return run(arguments);
}

void expect_verdict(const Finished& finished, int status, const std::string& line) {
  EXPECT_EQ(finished.status, status) << line;
  EXPECT_EQ(finished.out, line + "\n");
  EXPECT_EQ(finished.err, "");
}

void expect_error(const Finished& finished, int status, const char* words) {
  EXPECT_EQ(finished.status, status) << words;
  EXPECT_EQ(finished.out, "");
  EXPECT_HAS(finished.err, words);
}

TEST(VerifyHex, AcceptsAnySpellingAndLength) {
  for (const char* hex :
       {"90", "4801d8c3", "48 01 D8", "0x48, 0x01,0xd8\n\tc3", "eb00", "eb0090"}) {
    expect_verdict(privbox({"verify", "--hex", hex}), 0, "accepted");
  }
  expect_verdict(privbox({"verify", "--hex", "48", "01", "d8"}), 0, "accepted");
  for (const size_t nops : {4091, 4093, 4094, 4095, 4096, 4097}) {
    std::string hex;
    for (size_t i = 0; i < nops; ++i) hex += "90";
    expect_verdict(privbox({"verify", "--hex", hex}), 0, "accepted");
  }
}

TEST(VerifyHex, GivesOffsetInstructionAndRule) {
  for (const auto& [hex, line] : std::initializer_list<std::pair<const char*, std::string>>{
           {"90 48 89 47 08", "+0x1: mov [rdi+0x8], rax: rdi is not masked or checked"},
           {"0f30", "+0x0: wrmsr: the instruction is privileged or not on the allowlist"},
           {"ffe0", "+0x0: jmp rax: an indirect branch is unchecked: only a dispatch may make one"},
           {"e9 00 10 00 00", "+0x0: jmp 0x1005: the jump aims at no verified label"},
           {"06", "+0x0: bytes 06 0f 0b 90: the instruction is privileged or not on the allowlist"},
           {"90 b8 00", "+0x1: bytes b8 00: the bytes end inside this instruction"},
           {"f4 b8", "+0x0: hlt: the instruction is privileged or not on the allowlist"}}) {
    expect_verdict(privbox({"verify", "--hex", hex}), 1, "rejected at " + line);
  }
}

TEST(VerifyHex, KnowsTheCodeOfAnEarlierVersion) {
  const Finished finished = privbox({"verify", "--hex", "4881ccf80f0000 f7c400080000 74f1 c3"});
  EXPECT_EQ(finished.status, 1);
  EXPECT_HAS(finished.out, "ABI version 1, whose guards were branches. Rebuild the program");
}

TEST(Usage, MistakesExitWithTwo) {
  expect_error(privbox({"verify", "--hex", "909"}), 2, "odd number of digits");
  expect_error(privbox({"verify", "--hex", "nop"}), 2, "not hexadecimal");
  expect_error(privbox({"verify", "--hex", " "}), 2, "no bytes");
  expect_error(privbox({"verify", "--hex"}), 2, "--hex");
  expect_error(privbox({"verify", "file", "--hex", "90"}), 2, "excludes");
  expect_error(privbox({"verify"}), 2, "needs a FILE or --hex");
  expect_error(privbox({"status"}), 2, "PID");
  expect_error(privbox({"status", "../1"}), 2, "not a process id");
  expect_error(privbox({"nonsense"}), 2, "nonsense");
  expect_error(privbox({}), 2, "Usage");
  EXPECT_EQ(privbox({"--help"}).status, 0);
}

class VerifyFile : public ::testing::Test {
 protected:
  Finished verify(std::initializer_list<Bytes> parts, int64_t extra_size = 0) {
    Bytes all;
    for (const Bytes& part : parts) all.insert(all.end(), part.begin(), part.end());
    write_file(path_, all);
    std::filesystem::resize_file(path_, all.size() + extra_size);
    return privbox({"verify", path_});
  }
  const TemporaryDirectory directory_;
  const std::string path_ = directory_ / "an image";
  const Bytes first_ = image_of(assemble("endbr64; ret"), PRIVBOX_CODE, {{7, PRIVBOX_CODE}});
  static Bytes second(const char* source) {
    return image_of(assemble(source), PRIVBOX_CODE + PRIVBOX_PAGE);
  }
};

TEST_F(VerifyFile, FollowsLabelsFromImageToImage) {
  expect_verdict(verify({first_}), 0, "accepted: 1 image, 4096 bytes of code");
  expect_verdict(verify({first_, second("jmp START-4096")}), 0,
                 "accepted: 2 images, 8192 bytes of code");
  const Finished astray = verify({first_, second("nop; jmp START-4092")});
  EXPECT_EQ(astray.status, 1);
  EXPECT_HAS(astray.out, "rejected at +0x1 in image 2: jmp ");
}

TEST_F(VerifyFile, NamesWhatIsWrongWithAFile) {
  const std::string truncated = ": the file is truncated: it ends inside an image";
  const std::string foreign = ": not a Privbox image: wrong magic number";
  expect_verdict(verify({}), 1, "rejected: the file is empty");
  expect_verdict(verify({first_}, -1), 1, "rejected" + truncated);
  expect_verdict(verify({first_, second("nop")}, -4100), 1, "rejected in image 2" + truncated);
  expect_verdict(verify({{'h', 'i'}}), 1, "rejected" + foreign);
  expect_verdict(privbox({"verify", PRIVBOX_PROGRAM}), 1, "rejected" + foreign);
  expect_verdict(verify({first_}, int64_t{1} << 36), 1, "rejected in image 2" + foreign);
  expect_verdict(verify({first_, first_}), 1,
                 "rejected in image 2: the image does not start at the box's end");
  Bytes huge = first_;
  reinterpret_cast<privbox_image*>(huge.data())->code_size = 0xfffff000;
  expect_verdict(verify({huge}), 1, "rejected: the image has more than 16 MiB of code");
  expect_error(privbox({"verify", directory_ / "absent"}), 2, "No such file");
  expect_error(privbox({"verify", directory_ / "."}), 2, "Is a directory");
}

Support ready_machine() {
  Support s;
  s.bmi2 = s.xsave = s.glibc_recent = s.executable_memory = true;
  s.abi_version = PRIVBOX_ABI_VERSION;
  return s;
}

cli::Findings findings(const Support& support, const std::string& why_no_uring) {
  return {support, {.null_call_ns = 680, .mhz = 2600, .safe_ret = true}, false, why_no_uring};
}

std::string report(const Support& support, const std::string& why_no_uring = "") {
  std::ostringstream text;
  cli::DoctorReport(text).print(findings(support, why_no_uring));
  return text.str();
}

TEST(Doctor, ReportsOnThisMachine) {
  const Finished finished = privbox({"doctor"});
  EXPECT_EQ(finished.status, 0);
  const bool patched = std::filesystem::exists("/proc/sys/kernel/privbox_enabled");
  EXPECT_HAS(finished.out, patched ? "patched kernel        yes" : "patched kernel        NO");
  EXPECT_HAS(finished.out, __builtin_cpu_supports("bmi2") ? "BMI2                  yes"
                                                          : "BMI2                  NO");
  EXPECT_HAS(finished.out, " ns for getppid");
}

TEST(Doctor, GivesARemedyForEachLack) {
  EXPECT_EQ(report(ready_machine()).find("NO"), std::string::npos);
  EXPECT_HAS(report(ready_machine()), "chooses kernel");
  const auto expect_remedy = [](auto change, const char* remedy) {
    Support support = ready_machine();
    change(support);
    EXPECT_HAS(report(support), remedy);
    EXPECT_HAS(report(support), "chooses off");
  };
  expect_remedy([](Support& s) { s.abi_version.reset(); }, "tools/vm");
  expect_remedy([](Support& s) { s.abi_version = 99; }, "the kernel's is 99");
  expect_remedy([](Support& s) { s.create_error = EPERM; }, "kernel.privbox_group");
  expect_remedy([](Support& s) { s.create_error = EOPNOTSUPP, s.create_reason = "FRED is on"; },
                "NO: FRED is on");
  expect_remedy(
      [](Support& s) { s.create_error = EPERM, s.create_reason = "may make no new code"; },
      "MemoryDenyWriteExecute");
  expect_remedy([](Support& s) { s.bmi2 = false; }, "Haswell");
  expect_remedy([](Support& s) { s.xsave = false; }, "noxsave");
  expect_remedy([](Support& s) { s.glibc_recent = false; }, "Debian 12");
  expect_remedy([](Support& s) { s.executable_memory = false; }, "MemoryDenyWriteExecute");
}

TEST(Doctor, SaysWhichBackEndAutoTakesAndWhatItGives) {
  const std::string with_calls = cli::gain(base::kRegroupingSpeedup) + " with calls";
  const std::string filtered = report(ready_machine(), "a filter is set");
  EXPECT_HAS(filtered, "chooses calls: a filter is set");
  EXPECT_HAS(filtered, with_calls);
  EXPECT_HAS(report(ready_machine()), "chooses uring: io_uring works");
  const double uring = findings(ready_machine(), "").batched().uring;
  EXPECT_HAS(report(ready_machine()), cli::gain(uring) + " with uring");
}

TEST(Doctor, PromisesNoBoxWhereThereIsNone) {
  EXPECT_HAS(report(Support()), ", given mode kernel");
  EXPECT_EQ(report(ready_machine()).find("given mode kernel"), std::string::npos);
}

TEST(Doctor, SaysWhetherThereCanBeAVaultAndDomains) {
  const auto shown = [](const cli::VaultSupport& vault, const cli::DomainSupport& domains) {
    cli::Findings found = findings(ready_machine(), "");
    found.vault = vault;
    found.domains = domains;
    std::ostringstream text;
    cli::DoctorReport(text).print(found);
    cli::print_json(text, found);
    return text.str();
  };
  const std::string both = shown({true, 0, ""}, {"dispatch", ""});
  EXPECT_HAS(both,
             "vault                 available\n  domains               available, by dispatch\n");
  EXPECT_HAS(both, R"("vault":{"available":true,"reason":""},)"
                   R"("domains":{"available":true,"reason":"","intercept":"dispatch"}})");
  const std::string neither = shown({}, {"", "no PKU"});
  EXPECT_HAS(neither, "CONFIG_PRIVBOX_VAULT");
  EXPECT_HAS(neither, "domains               not available: no PKU\n");
  EXPECT_HAS(neither, R"("vault":{"available":false,"reason":"the running kernel has no)");
  EXPECT_HAS(shown({true, EPERM, "needs a group"}, {}), "Set sysctl kernel.privbox_vault_group");
}

TEST(Doctor, QuotesAReasonInJson) {
  std::ostringstream text;
  cli::print_json(text, findings(ready_machine(), "a \"b\" \\\n"));
  EXPECT_HAS(text.str(), R"("batch":{"auto":"calls","reason":"a \"b\" \\?",)");
}

TEST(Doctor, ComparesGlibcVersionsAsNumbers) {
  for (const char* version : {"2.35", "2.100", "3.0"})
    EXPECT_TRUE(detail::is_recent_glibc(version));
  for (const char* version : {"2.34", "2.4", ""}) EXPECT_FALSE(detail::is_recent_glibc(version));
}

class StatusReport : public ::testing::Test {
 protected:
  void put(const std::string& name, const std::string& text) {
    const std::filesystem::path path = proc_ / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  std::string status() {
    std::ostringstream text;
    try {
      cli::print_status(text, proc_ / "7");
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return text.str();
  }
  const TemporaryDirectory proc_;
};

TEST_F(StatusReport, ListsTheProcessAndItsThreads) {
  put("7/comm", "server\n");
  put("7/privbox",
      "gate_calls: 5000000000\ninvokes: 3\nside_exits: 2\ncode_bytes: 8192\nlater: x\n");
  put("7/task/10/comm", "a\033[2J\n");
  put("7/task/10/privbox", "gate_calls: 5000000000\ninvokes: 3\nside_exits: 2\n");
  put("7/task/7/comm", "server\n");
  put("7/task/7/privbox", "gate_calls: 0\ninvokes: 0\nside_exits: 0\n");
  put("7/task/8/comm", "ended\n");
  EXPECT_EQ(status(), R"(process 7 (server)
gate_calls: 5000000000
invokes: 3
side_exits: 2
code_bytes: 8192

thread   name                 gate_calls        invokes     side_exits
7        server                        0              0              0
10       a?[2J                5000000000              3              2
)");
}

TEST_F(StatusReport, ShowsTheVaultsOfAProcessAndItsChildren) {
  const auto process = [&](const std::string& id, const std::string& parent,
                           const std::string& counts) {
    put(id + "/comm", "server\n");
    put(id + "/status", "Name:\tserver\nPPid:\t" + parent + "\n");
    put(id + "/privbox", counts);
  };
  process("7", "1", "code_bytes: 0\nvault: 1\nvault_calls: 3\nvault_bytes: 8192\n");
  put("7/task/7/comm", "server\n");
  put("7/task/7/privbox", "vault_calls: 3\n");
  process("8", "7", "vault: 1\nvault_sealed: 1\nvault_calls: 900\n");
  process("9", "7", "vault: 0\n");
  process("10", "7", "vault: 1\nvault_sealed: 1\nvault_wiped: 1\n");
  process("11", "1", "vault: 1\n");
  const std::string children = R"(
child    name                      vault    vault_calls
8        server                   sealed            900
10       server                    wiped              0
)";
  EXPECT_EQ(status(), R"(process 7 (server)
vault: open
vault_calls: 3
vault_bytes: 8192

thread   name                vault_calls
7        server                        3
)" + children);
  put("7/privbox", "vault: 0\n");
  EXPECT_EQ(status(), "process 7 (server)\nvault: none\n" + children);
  put("7/privbox", "code_bytes: 4096\nvault: 1\nvault_wiped: 1\n");
  EXPECT_HAS(status(), "code_bytes: 4096\nvault: wiped\n");
  EXPECT_HAS(status(), "Restart the process");
  EXPECT_HAS(status(), "side_exits    vault_calls\n");
}

TEST_F(StatusReport, SaysWhyThereIsNothing) {
  EXPECT_HAS(status(), "there is no process 7");
  put("7/comm", "server\n");
  EXPECT_HAS(status(), "no Privbox support");
  put("7/privbox", "gate_calls: 0\ninvokes: 0\nside_exits: 0\ncode_bytes: 0\n");
  EXPECT_HAS(status(), "has no code in ring 0, and this kernel is too old to show a vault");
  put("7/privbox", "code_bytes: 0\nvault: 0\n");
  EXPECT_HAS(status(), "has no code in ring 0, and no vault");
  EXPECT_HAS(status(), "OPENSSL_CONF");
  expect_error(privbox({"status", "4294967295"}), 1, "there is no process");
}

}  // namespace
}  // namespace privbox::testing
