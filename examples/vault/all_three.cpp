// SPDX-License-Identifier: MIT
// A box, a vault and a domain in one process. The loop runs in ring 0 and reads a message from each
// line, such as <login password="..."/>. expat parses that in a domain, and ring 2 has the
// password.
#include <expat.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <iostream>
#include <privbox.hpp>
#include <string>
#include <string_view>

#include "calls.hpp"

PRIVBOX_VAULT_IMPORT(passwords);

using privbox::domain;

class Parser {
 public:
  explicit Parser(domain made) : expat_(std::move(made)) {
    expat_.load("libexpat.so.1").value();
    on_start_ = *expat_.callback<XML_StartElementHandler>(
        [this](auto, auto, domain::Foreign<const char*> attributes) { note(attributes); });
  }

  // Empty if the message has none, or is no XML.
  std::string password_in(const std::string& message) {
    password_[0] = '\0';
    char* theirs = expat_.allocate<char>(message.size());
    if (theirs == nullptr) return {};
    message.copy(theirs, message.size());
    XML_Parser parser = *gate<decltype(XML_ParserCreate)>("XML_ParserCreate")(nullptr);
    gate<decltype(XML_SetStartElementHandler)>("XML_SetStartElementHandler")(parser, on_start_)
        .value();
    const XML_Status status = *gate<decltype(XML_Parse)>("XML_Parse")(
        parser, theirs, static_cast<int>(message.size()), 1);
    gate<decltype(XML_ParserFree)>("XML_ParserFree")(parser).value();
    expat_.release(theirs);
    return status == XML_STATUS_OK ? password_ : "";
  }

 private:
  template <class Signature>
  domain::Gate<Signature> gate(const char* name) {
    return *expat_.gate<Signature>(name);
  }

  // Names and values take turns, up to a null pointer.
  void note(domain::Foreign<const char*> attributes) {
    for (int index = 0;; index += 2) {
      const auto name = attributes.at(index);
      const auto value = attributes.at(index + 1);
      char text[16];
      if (!name || !*name || !value) return;
      if (name->read_text(text, sizeof text) && std::string_view(text) == "password") {
        static_cast<void>(value->read_text(password_, sizeof password_));
      }
    }
  }

  domain expat_;
  XML_StartElementHandler on_start_;
  char password_[129] = {};
};

int ring() {
  int selector = 0;
  asm volatile("mov %%cs, %0" : "=r"(selector));
  return selector & 3;
}

void serve(Parser& parser) {
  for (std::string message; std::getline(std::cin, message);) {
    const bool right = check_password(parser.password_in(message));
    const int in_vault = vault_ring();
    std::printf("%s (loop in ring %d, password in ring %d)\n", right ? "right" : "wrong", ring(),
                in_vault);
  }
}

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: example-all-three PASSWORD_FILE\n";
    return 2;
  }
  privbox::vault::create(passwords);
  const int file = open(argv[1], O_RDONLY);
  if (!load_password(file)) {
    std::cerr << "cannot read a password from " << argv[1] << '\n';
    return 1;
  }
  close(file);
  Parser parser(domain::create().value());
  privbox::boxed<serve>(parser);
} catch (const privbox::vault::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
