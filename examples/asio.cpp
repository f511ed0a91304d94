// SPDX-License-Identifier: MIT
// usage: example-asio PORT. A Boost.Asio echo server whose io_context runs in a box.
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <iostream>
#include <memory>
#include <privbox.hpp>

namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

struct Client {
  tcp::socket socket;
  std::array<char, 4096> buffer;
};

void echo(const std::shared_ptr<Client>& client) {
  const auto on_read = [client](error_code error, std::size_t size) {
    if (error) return;
    asio::async_write(client->socket, asio::buffer(client->buffer, size),
                      [client](error_code failure, std::size_t /*size*/) {
                        if (!failure) echo(client);
                      });
  };
  client->socket.async_read_some(asio::buffer(client->buffer), on_read);
}

void admit(tcp::acceptor& acceptor) {
  acceptor.async_accept([&acceptor](error_code error, tcp::socket socket) {
    if (!error) echo(std::make_shared<Client>(Client{std::move(socket), {}}));
    admit(acceptor);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  asio::io_context context(1);
  const auto port = static_cast<unsigned short>(argc > 1 ? std::stoi(argv[1]) : 0);
  tcp::acceptor acceptor(context, {asio::ip::address_v4::loopback(), port});
  std::cout << "listening on port " << acceptor.local_endpoint().port() << std::endl;
  admit(acceptor);
  // The reactor and every handler are boxed with it. With more threads, each makes this call.
  privbox::invoke([&] { context.run(); });
} catch (const std::exception& error) {
  std::cerr << "asio: " << error.what() << '\n';
  return 1;
}
