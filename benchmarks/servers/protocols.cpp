// SPDX-License-Identifier: MIT
#include "protocols.hpp"

#include <algorithm>
#include <initializer_list>

#include "../io_server/io_server.hpp"

namespace bench {
namespace {

std::string padded(size_t value, size_t width) {
  const std::string digits = std::to_string(value);
  return std::string(width - digits.size(), '0') + digits;
}

std::string redis_command(std::initializer_list<std::string> words) {
  std::string text = "*" + std::to_string(words.size()) + "\r\n";
  for (const std::string& word : words) {
    text.append("$").append(std::to_string(word.size())).append("\r\n").append(word).append("\r\n");
  }
  return text;
}

// No two stretches of a long value are alike, so bytes out of order are a wrong reply.
std::string value_of(size_t version, size_t size) {
  constexpr size_t head = 32;
  static const std::string filler = [] {
    std::string text;
    for (size_t count = 0; text.size() < largest_value; ++count) text += std::to_string(count);
    return text;
  }();
  if (size <= head) return padded(version, size);
  return padded(version, head).append(filler, 0, size - head);
}

Exchange memcached_exchange(size_t connection, size_t number, size_t value_size) {
  constexpr size_t period = 11;
  // With more, memcached would evict long values.
  constexpr size_t bytes_for_a_connection = 400'000;
  const size_t keys = std::clamp<size_t>(bytes_for_a_connection / value_size, 1, 1000);
  const size_t last_set = number / period;
  const size_t age = number % period * 97 % std::min(last_set + 1, keys);
  const size_t version = last_set - age;
  const std::string key = "key:" + padded(connection * keys + version % keys, 12);
  const std::string value = std::to_string(value_size) + "\r\n" + value_of(version, value_size);
  if (number % period == 0) return {"set " + key + " 0 0 " + value + "\r\n", "STORED\r\n"};
  return {"get " + key + "\r\n", "VALUE " + key + " 0 " + value + "\r\nEND\r\n"};
}

Exchange redis_exchange(size_t connection, size_t number, size_t value_size) {
  constexpr size_t period = 5;
  const std::string suffix = padded(connection, 12);
  const auto value = [&] { return value_of(number / period % 1000, value_size); };
  switch (number % period) {
    case 0: return {"PING\r\n", "+PONG\r\n"};
    case 1: return {redis_command({"PING"}), "+PONG\r\n"};
    case 2: return {redis_command({"SET", "key:" + suffix, value()}), "+OK\r\n"};
    case 3:
      return {redis_command({"GET", "key:" + suffix}),
              "$" + std::to_string(value_size) + "\r\n" + value() + "\r\n"};
    default:
      return {redis_command({"INCR", "counter:" + suffix}),
              ":" + std::to_string(number / period + 1) + "\r\n"};
  }
}

Exchange http_exchange(size_t connection, size_t number, size_t page_size) {
  constexpr size_t date_size = 29;
  const WebPage page = web_page((connection + number) % web_pages, page_size);
  return {"GET /" + page.name + " HTTP/1.1\r\nHost: localhost\r\n\r\n",
          "HTTP/1.1 200 OK\r\nServer: nginx\r\nDate: " + std::string(date_size, '?') +
              "\r\nContent-Type: text/html\r\nContent-Length: " + std::to_string(page_size) +
              "\r\nConnection: keep-alive\r\nAccept-Ranges: bytes\r\n\r\n" + page.text,
          '?'};
}

Protocol with_size(Exchange (*exchange)(size_t, size_t, size_t), size_t size) {
  return [=](size_t connection, size_t number) { return exchange(connection, number, size); };
}

}  // namespace

Protocol memcached_protocol(size_t value_size) { return with_size(memcached_exchange, value_size); }
Protocol redis_protocol(size_t value_size) { return with_size(redis_exchange, value_size); }
Protocol http_protocol(size_t page_size) { return with_size(http_exchange, page_size); }

WebPage web_page(size_t number, size_t size) {
  return {std::to_string(number) + ".html", value_of(number, size)};
}

Protocol pipelined(Protocol protocol, size_t depth) {
  if (depth == 1) return protocol;
  return [protocol = std::move(protocol), depth](size_t connection, size_t number) {
    Exchange all = protocol(connection, number * depth);
    for (size_t i = 1; i < depth; ++i) {
      const Exchange next = protocol(connection, number * depth + i);
      all.request += next.request;
      all.reply += next.reply;
    }
    return all;
  };
}

Exchange io_server_exchange(size_t connection, size_t number) {
  Exchange exchange{std::string(io_message_size, '\0'), std::string(io_message_size, '\0')};
  for (size_t i = 0; i < io_message_size; ++i) {
    exchange.request[i] = static_cast<char>(connection + number + i + i / 256);
    exchange.reply[i] = static_cast<char>(~exchange.request[i]);
  }
  return exchange;
}

}  // namespace bench
