// SPDX-License-Identifier: MIT
// The real servers' command lines: on loopback, with one thread or process that serves.
#pragma once

#include <string>

#include "server_process.hpp"

namespace bench {

enum class Build { stock, privbox };

std::string program_name(const std::string& server, Build build);

Launch memcached_launch(Build build);
Launch redis_launch(Build build);

// A master and its worker, which serves the files that http_protocol() asks for.
Launch nginx_launch(const std::string& program, size_t page_size, bool sendfile);

}  // namespace bench
