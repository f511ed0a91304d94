// SPDX-License-Identifier: MIT
#include "plan.hpp"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <set>
#include <sstream>
#include <stdexcept>

#include "../support/options.hpp"

namespace bench {

const char* const usage = R"(usage: bench-batch [OPTION...]
Measures requests per second of server CPU, and p99, over stock. All sides run at once.
  --servers=LIST  of memcached, memcached-1.6.38, redis, redis-8.0, valkey, valkey-9.1, nginx,
                  nginx_sendfile (default: memcached,redis)
  --shapes=LIST   of 50, 1, 4, 200 (connections), pipelined (16 deep), large (100 KB values),
                  reconnect (a connection for each request); or all (default: 50)
  --sides=LIST    besides stock (default: again,default,uring,calls,boxed):
                    again              stock once more, which shows the noise
                    default            ours, with no setting
                    uring, calls, off  ours, unboxed, with that PRIVBOX_BATCH
                    boxed, ring0       calls, in mode user and in mode kernel
  --preload=NAME=LIBRARY[,VARIABLE=VALUE...]
                  one more side: stock, with this in LD_PRELOAD
  --build=NAME=DIRECTORY[,VARIABLE=VALUE...]
                  one more side: ours, from this bin directory
  --nginx=PATH    default: /usr/sbin/nginx
  --starts=N      times that the servers are started afresh (default 3)
  --rounds=N      slices for each side after each start (default 20)
  --slice_ms=N    default 50
  --warm_ms=N     load before the first slice (default 300)
  --json          print JSON
)";

namespace {

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

std::pair<std::string, std::string> split_assignment(const std::string& text, const char* form) {
  const size_t sign = text.find('=');
  if (sign == 0 || sign == std::string::npos) {
    throw std::invalid_argument("'" + text + "' is not " + form);
  }
  return {text.substr(0, sign), text.substr(sign + 1)};
}

template <typename Item>
std::vector<Item> choose(const std::vector<Item>& known, const std::string& list,
                         const std::string& kind) {
  std::vector<Item> chosen;
  for (const std::string& name : split(list)) {
    const auto found = std::ranges::find(known, name, &Item::name);
    if (found == known.end()) {
      throw std::invalid_argument(("there is no " + kind).append(" named '" + name + "'"));
    }
    chosen.push_back(*found);
  }
  return chosen;
}

// Servers run in a directory of their own, and ld.so only warns of a library that is missing.
std::string existing(const std::string& path, const std::string& remedy) {
  if (!std::filesystem::exists(path)) throw std::invalid_argument(path + " is missing. " + remedy);
  return std::filesystem::absolute(path);
}

Side extra_side(const std::string& text, Build build) {
  const std::vector<std::string> items = split(text);
  const auto [name, given] = split_assignment(items.empty() ? "" : items[0], "NAME=PATH");
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '-'; };
  if (!std::ranges::all_of(name, is_plain)) {
    throw std::invalid_argument("name the side '" + name + "' with letters, digits, _ and -");
  }
  Side side{name, build};
  (build == Build::stock ? side.variables["LD_PRELOAD"] : side.directory) =
      existing(given, "The side " + name + " needs it.");
  for (size_t i = 1; i < items.size(); ++i) {
    side.variables.insert(split_assignment(items[i], "VARIABLE=VALUE"));
  }
  return side;
}

void complete(Plan& plan, const std::vector<Side>& extra_sides) {
  std::erase_if(plan.sides, [](const Side& side) { return side.name == "stock"; });
  plan.sides.insert(plan.sides.begin(), known_sides().front());
  plan.sides.insert(plan.sides.end(), extra_sides.begin(), extra_sides.end());
  std::set<std::string> names;
  for (const Side& side : plan.sides) {
    if (!names.insert(side.name).second) {
      throw std::invalid_argument("two sides are named " + side.name);
    }
  }
  if (plan.servers.empty() || plan.shapes.empty()) {
    throw std::invalid_argument("name at least one server and one shape");
  }
  if (std::ranges::count(plan.servers, nullptr, &Server::drop_in) != 0) {
    plan.nginx = existing(plan.nginx, "Name nginx with --nginx=PATH, or run tools/bench batch.");
  }
}

}  // namespace

Plan parse_plan(std::span<char*> arguments) {
  Plan plan{choose(known_servers(), "memcached,redis", "server"),
            choose(known_shapes(), "50", "shape"),
            choose(known_sides(), "again,default,uring,calls,boxed", "side")};
  std::vector<Side> extra_sides;
  for (const std::string argument : arguments) {
    const std::string option = argument.substr(0, argument.find('=') + 1);
    const std::string value = argument.substr(option.size());
    if (argument == "--help" || argument == "-h") {
      plan.help = true;
    } else if (argument == "--json") {
      plan.json = true;
    } else if (option == "--servers=") {
      plan.servers = choose(known_servers(), value, "server");
    } else if (option == "--shapes=") {
      plan.shapes = value == "all" ? known_shapes() : choose(known_shapes(), value, "shape");
    } else if (option == "--sides=") {
      plan.sides = choose(known_sides(), value, "side");
    } else if (option == "--preload=" || option == "--build=") {
      extra_sides.push_back(
          extra_side(value, option == "--build=" ? Build::privbox : Build::stock));
    } else if (option == "--nginx=") {
      plan.nginx = value;
    } else if (!parse_count(argument, "--starts=", plan.starts) &&
               !parse_count(argument, "--rounds=", plan.rounds) &&
               !parse_count(argument, "--slice_ms=", plan.slice_ms) &&
               !parse_count(argument, "--warm_ms=", plan.warm_ms)) {
      throw std::invalid_argument("cannot use " + argument);
    }
  }
  complete(plan, extra_sides);
  return plan;
}

}  // namespace bench
