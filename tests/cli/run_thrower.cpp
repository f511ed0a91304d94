// SPDX-License-Identifier: MIT
// Throws from a signal handler, through the frames that `privbox run` puts around system().
#include <csignal>
#include <cstdio>
#include <cstdlib>

int main() {
  std::signal(SIGUSR1, [](int) { throw 7; });
  try {
    return std::system("kill -USR1 $PPID; exec sleep 5 >&- 2>&-");
  } catch (int thrown) {
    std::printf("caught %d\n", thrown);
  }
}
