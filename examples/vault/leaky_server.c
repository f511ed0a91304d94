/* SPDX-License-Identifier: MIT */
/*
 * A TLS echo server with Heartbleed's bug, on purpose: it believes the length that the client
 * claims. It serves one connection, on loopback. Its key is a file's name, or privbox:FILE for the
 * vault.
 */
#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/store.h>
#include <stdio.h>
#include <unistd.h>

struct heartbeat {
  uint32_t length;
  char text[60];
};

static EVP_PKEY* load_key(const char* name) {
  OSSL_STORE_CTX* store = OSSL_STORE_open(name, NULL, NULL, NULL, NULL);
  OSSL_STORE_INFO* found = store != NULL ? OSSL_STORE_load(store) : NULL;
  EVP_PKEY* key = found != NULL ? OSSL_STORE_INFO_get1_PKEY(found) : NULL;
  OSSL_STORE_INFO_free(found);
  OSSL_STORE_close(store);
  return key;
}

static int accept_one(int port) {
  const struct sockaddr_in address = {
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (const struct sockaddr*)&address, sizeof address) != 0 ||
      listen(listener, 1) != 0) {
    perror("cannot listen");
    return -1;
  }
  return accept(listener, NULL, NULL);
}

static int echo(SSL* connection, struct heartbeat* beat) {
  if (SSL_read(connection, beat, sizeof *beat) <= 0) return 0;
  /* The bug. It stops at the end of the heap only so that the server lives to show the leak. */
  const size_t heap_left = (char*)sbrk(0) - beat->text;
  const size_t length = ntohl(beat->length) < heap_left ? ntohl(beat->length) : heap_left;
  size_t written = 0;
  return SSL_write_ex(connection, beat->text, length, &written) && SSL_shutdown(connection) >= 0;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fputs("usage: example-leaky-server PORT CERTIFICATE KEY\n", stderr);
    return 2;
  }
  struct heartbeat* beat = calloc(1, sizeof *beat);
  SSL_CTX* settings = SSL_CTX_new(TLS_server_method());
  SSL* connection = NULL;
  const int served = beat != NULL && settings != NULL &&
                     SSL_CTX_use_certificate_chain_file(settings, argv[2]) == 1 &&
                     SSL_CTX_use_PrivateKey(settings, load_key(argv[3])) == 1 &&
                     (connection = SSL_new(settings)) != NULL &&
                     SSL_set_fd(connection, accept_one(atoi(argv[1]))) == 1 &&
                     SSL_accept(connection) == 1 && echo(connection, beat);
  ERR_print_errors_fp(stderr);
  free(beat);
  return served ? 0 : 1;
}
