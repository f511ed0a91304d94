// SPDX-License-Identifier: MIT
// The launcher's command line, which `privbox confine` and the monitor's exec both write:
//
//   privbox-confine STATE ROOT... -- PATH ARGUMENT...
//
// STATE is kFirst or kFirstWithNetwork. Later it is what the first launcher found out, a colon, and
// what the last program hands on. Each ROOT is `w` or `r` and a real path.
// The program's variables are the launcher's, each after kVariableMark.
#pragma once

namespace privbox::confine {

inline constexpr const char* kFirst = "first";
inline constexpr const char* kFirstWithNetwork = "first,network";
inline constexpr const char* kEndOfRoots = "--";
inline constexpr char kVariableMark = '=';

}  // namespace privbox::confine
