// SPDX-License-Identifier: MIT
#include "catalogue.hpp"

#include <filesystem>

namespace bench {
namespace {

size_t value_size(const Server& server, const Shape& shape) {
  return shape.large_values ? largest_value : server.value_size;
}

// With no mode named, a patched kernel would box the server.
Side ours(const char* name, const char* back_end, const char* mode = "off") {
  return {name, Build::privbox, {{"PRIVBOX_BATCH", back_end}, {"PRIVBOX_MODE", mode}}};
}

Server variant(Server server, const char* name, const char* program) {
  server.name = name;
  server.program = program;
  return server;
}

std::vector<std::string> privbox_run(const Side& side) {
  std::vector<std::string> words{"privbox", "run", "--batch"};
  if (const std::string mode = side.setting("PRIVBOX_MODE"); mode != "auto") {
    words.insert(words.end(), {"--mode", mode});
  }
  words.emplace_back("--");
  return words;
}

}  // namespace

std::string Side::setting(const std::string& variable) const {
  const auto found = variables.find(variable);
  return found == variables.end() ? "auto" : found->second;
}

bool Side::is_boxed() const {
  const std::string mode = setting("PRIVBOX_MODE");
  return mode == "user" || mode == "kernel";
}

const std::vector<Server>& known_servers() {
  constexpr size_t welcome_page_size = 615;
  static const Server memcached{"memcached", memcached_launch, memcached_protocol,
                                memcached_value_size};
  static const Server redis{"redis", redis_launch, redis_protocol, redis_value_size};
  static const std::vector<Server> servers{
      memcached,
      variant(memcached, "memcached-1.6.38", "memcached-1.6.38"),
      redis,
      variant(redis, "redis-8.0", "redis-server-8.0"),
      variant(redis, "valkey", "valkey-server"),
      variant(redis, "valkey-9.1", "valkey-server-9.1"),
      {"nginx", nullptr, http_protocol, welcome_page_size},
      {"nginx_sendfile", nullptr, http_protocol, welcome_page_size, true},
  };
  return servers;
}

const std::vector<Shape>& known_shapes() {
  static const std::vector<Shape> shapes{
      {.name = "50"},
      {.name = "1", .connections = 1},
      {.name = "4", .connections = 4},
      {.name = "200", .connections = 200},
      {.name = "pipelined", .depth = 16},
      {.name = "large", .large_values = true},
      {.name = "reconnect", .reconnects = true},
  };
  return shapes;
}

const std::vector<Side>& known_sides() {
  static const std::vector<Side> sides{
      {"stock", Build::stock},        {"again", Build::stock},          {"default", Build::privbox},
      ours("uring", "uring"),         ours("calls", "calls"),           ours("off", "off"),
      ours("boxed", "calls", "user"), ours("ring0", "calls", "kernel"),
  };
  return sides;
}

Launch launch_for(const Server& server, const Shape& shape, const Side& side,
                  const std::string& nginx) {
  Launch launch = server.drop_in != nullptr
                      ? server.drop_in(side.build)
                      : nginx_launch(nginx, value_size(server, shape), server.sendfile);
  if (!server.program.empty()) launch.command[0] = program_name(server.program, side.build);
  if (server.drop_in == nullptr && side.build == Build::privbox) {
    const std::vector<std::string> wrapper = privbox_run(side);
    launch.command.insert(launch.command.begin(), wrapper.begin(), wrapper.end());
  }
  launch.command[0] = std::filesystem::path(side.directory) / launch.command[0];
  launch.variables = side.variables;
  return launch;
}

Protocol protocol_for(const Server& server, const Shape& shape) {
  return pipelined(server.protocol(value_size(server, shape)), shape.depth);
}

}  // namespace bench
