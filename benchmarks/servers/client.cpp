// SPDX-License-Identifier: MIT
#include "client.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <stdexcept>
#include <string_view>

namespace bench {
namespace {

constexpr size_t buffer_size = size_t{128} * 1024;

bool continues(const Exchange& exchange, size_t offset, std::string_view bytes) {
  const std::string_view expected = std::string_view(exchange.reply).substr(offset, bytes.size());
  if (expected == bytes) return true;
  if (!exchange.wildcard || expected.size() != bytes.size()) return false;
  // Only the part with wildcards is compared byte by byte, which would slow the client.
  const size_t loose = expected.rfind(*exchange.wildcard) + 1;
  const auto fits = [&](char wanted, char got) {
    return wanted == got || wanted == exchange.wildcard;
  };
  return std::ranges::equal(expected.substr(0, loose), bytes.substr(0, loose), fits) &&
         expected.substr(loose) == bytes.substr(loose);
}

}  // namespace

Client::Client(std::vector<File> sockets, Protocol protocol, std::function<File()> reconnect)
    : protocol_(std::move(protocol)),
      reconnect_(std::move(reconnect)),
      epoll_(check(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
      buffer_(buffer_size) {
  for (File& socket : sockets) {
    streams_.push_back({.socket = std::move(socket)});
    watch(streams_.size() - 1);
  }
}

Latencies Client::run(size_t requests, Clock::time_point deadline) {
  constexpr int patience_ms = 60'000;
  Latencies latencies;
  size_t sent = 0;
  for (; sent < std::min(requests, streams_.size()); ++sent) send_next(sent);
  std::vector<epoll_event> events(streams_.size());
  while (latencies.size() < sent) {
    const int ready =
        epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), patience_ms);
    if (ready < 0 && errno == EINTR) continue;
    if (check(ready, "epoll_wait") == 0) throw std::runtime_error("the server does not answer");
    for (int i = 0; i < ready; ++i) {
      const size_t index = events[i].data.u64;
      if (!receive(streams_[index])) continue;
      const auto now = Clock::now();
      latencies.push_back(now - streams_[index].started);
      if (sent < requests && now < deadline) {
        send_next(index);
        ++sent;
      }
    }
  }
  return latencies;
}

void Client::watch(size_t index) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = index}};
  check(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, streams_[index].socket.get(), &event), "epoll_ctl");
}

void Client::send_next(size_t index) {
  Stream& stream = streams_[index];
  stream.exchange = protocol_(index, stream.sent++);
  stream.received = 0;
  stream.started = Clock::now();
  if (!stream.socket.is_open()) {
    stream.socket = reconnect_();
    watch(index);
  }
  const std::string& request = stream.exchange.request;
  check(send(stream.socket.get(), request.data(), request.size(), MSG_NOSIGNAL), "send");
}

bool Client::receive(Stream& stream) {
  constexpr size_t shown = 300;
  const size_t size = check(recv(stream.socket.get(), buffer_.data(), buffer_.size(), 0), "recv");
  if (size == 0) throw std::runtime_error("the server hung up");
  const std::string_view bytes(buffer_.data(), size);
  if (!continues(stream.exchange, stream.received, bytes)) {
    throw std::runtime_error("wrong reply: " + std::string(bytes.substr(0, shown)));
  }
  stream.received += size;
  if (stream.received < stream.exchange.reply.size()) return false;
  if (reconnect_) stream.socket = File();
  return true;
}

}  // namespace bench
