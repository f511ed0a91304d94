// SPDX-License-Identifier: MIT
// Checks each line of its input against a password that this part of the process cannot read.
#include <fcntl.h>
#include <unistd.h>

#include <iostream>
#include <string>

#include "calls.hpp"

PRIVBOX_VAULT_IMPORT(passwords);

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: example-vault PASSWORD_FILE\n";
    return 2;
  }
  privbox::vault::create(passwords);
  const int file = open(argv[1], O_RDONLY);
  if (!load_password(file)) {
    std::cerr << "cannot read a password from " << argv[1] << '\n';
    return 1;
  }
  close(file);
  for (std::string guess; std::getline(std::cin, guess);) {
    std::cout << (check_password(guess) ? "right" : "wrong") << '\n';
  }
} catch (const privbox::vault::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
