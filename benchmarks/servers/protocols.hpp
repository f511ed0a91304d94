// SPDX-License-Identifier: MIT
// The requests that the client sends, each with the only right reply.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

namespace bench {

struct Exchange {
  std::string request;
  std::string reply;
  std::optional<char> wildcard{};  // in the reply, it stands for any byte
};

// The exchange with this number on this connection. Connections share no keys.
using Protocol = std::function<Exchange(size_t connection, size_t number)>;

constexpr size_t memcached_value_size = 32;
constexpr size_t redis_value_size = 3;
constexpr size_t largest_value = 100'000;

// One set to ten gets.
Protocol memcached_protocol(size_t value_size = memcached_value_size);

// The five commands of `redis-benchmark -t ping,get,set,incr`, in equal parts.
Protocol redis_protocol(size_t value_size = redis_value_size);

// Gets of the files that web_page() gives, from nginx.
Protocol http_protocol(size_t page_size);

struct WebPage {
  std::string name;
  std::string text;
};

constexpr size_t web_pages = 8;
WebPage web_page(size_t number, size_t size);

// Sends that many requests at once, and awaits all their replies.
Protocol pipelined(Protocol protocol, size_t depth);

Exchange io_server_exchange(size_t connection, size_t number);

}  // namespace bench
