// SPDX-License-Identifier: MIT
// What bench-batch can compare: servers, shapes of load, and sides.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "../servers/launches.hpp"
#include "../servers/protocols.hpp"

namespace bench {

struct Shape {
  std::string name;
  size_t connections = 50;
  size_t depth = 1;  // requests in flight on a connection
  bool large_values = false;
  bool reconnects = false;
};

struct Side {
  std::string name;
  Build build;
  std::map<std::string, std::string> variables{};  // its stats lines must bear these out
  std::string directory{};                         // of its programs, if not beside this one

  // "auto" if the side does not set the variable.
  [[nodiscard]] std::string setting(const std::string& variable) const;
  [[nodiscard]] bool is_boxed() const;
};

struct Server {
  std::string name;
  Launch (*drop_in)(Build);  // null for nginx, which is not rebuilt
  Protocol (*protocol)(size_t value_size);
  size_t value_size;
  bool sendfile = false;
  std::string program{};  // of another version or a fork, which takes the same command line
};

const std::vector<Server>& known_servers();
const std::vector<Shape>& known_shapes();
const std::vector<Side>& known_sides();

Launch launch_for(const Server& server, const Shape& shape, const Side& side,
                  const std::string& nginx);
Protocol protocol_for(const Server& server, const Shape& shape);

}  // namespace bench
