// SPDX-License-Identifier: MIT
#include "launches.hpp"

#include "protocols.hpp"

namespace bench {

std::string program_name(const std::string& server, Build build) {
  return server + (build == Build::stock ? "-stock" : "-privbox");
}

// Only root is asked for a user. Staying root keeps the signal that ends the child with us.
Launch memcached_launch(Build build) {
  return {{program_name("memcached", build), "-l", "127.0.0.1", "-p", "ADDRESS", "-U", "0", "-t",
           "1", "-u", "root"}};
}

Launch redis_launch(Build build) {
  return {{program_name("redis-server", build), "--bind", "127.0.0.1", "--port", "ADDRESS",
           "--save", ""}};
}

Launch nginx_launch(const std::string& program, size_t page_size, bool sendfile) {
  Launch launch{{program, "-p", ".", "-c", "nginx.conf", "-e", "stderr"}};
  std::string& configuration = launch.files["nginx.conf"];
  // The directory is private, so the worker must stay who we are.
  if (geteuid() == 0) configuration = "user root;\n";
  configuration += R"(daemon off; worker_processes 1; pid nginx.pid;
events { worker_connections 1024; }
http {
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp;
  scgi_temp_path tmp; access_log off; keepalive_requests 1000000000; keepalive_timeout 1h;
  server_tokens off; etag off; add_header Last-Modified "";
  server { listen 127.0.0.1:ADDRESS; root .; }
)";
  configuration += sendfile ? "  sendfile on; tcp_nopush on;\n}\n" : "}\n";
  for (size_t number = 0; number < web_pages; ++number) {
    WebPage page = web_page(number, page_size);
    launch.files[page.name] = std::move(page.text);
  }
  return launch;
}

}  // namespace bench
