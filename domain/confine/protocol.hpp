// SPDX-License-Identifier: MIT
// The launcher's command line, which `privbox confine` and the monitor's exec both write:
//
//   privbox-confine STATE ROOT... -- PATH ARGUMENT...
//
// STATE is kFirst, and after it kWithNetwork and kQuiet if they are wanted. Later it is what the
// first launcher found out, a colon, and what the last program hands on. Each ROOT is `w` or `r`
// and a real path. The program's variables are the launcher's, each after kVariableMark.
#pragma once

namespace privbox::confine {

inline constexpr const char* kFirst = "first";
inline constexpr const char* kWithNetwork = ",network";
inline constexpr const char* kQuiet = ",quiet";
inline constexpr const char* kEndOfRoots = "--";
inline constexpr char kVariableMark = '=';

}  // namespace privbox::confine
