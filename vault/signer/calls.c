/* SPDX-License-Identifier: MIT */
/* The privcalls of the vault that holds TLS keys. Ring 3 knows a key by its index in a table. */
#include <errno.h>
#include <privbox/privcall.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "key.h"

struct shared_key {
  atomic_int references;
  pid_t process;
  struct key key;
};

enum { MAX_KEYS = 1 << 16 };

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct shared_key* table[MAX_KEYS];
static atomic_int signing_level;
static atomic_int sealed;

static void release(struct shared_key* shared) {
  if (atomic_fetch_sub(&shared->references, 1) != 1) return;
  key_clear(&shared->key);
  free(shared);
}

static long add(struct shared_key* shared) {
  long handle = 0;
  pthread_mutex_lock(&table_lock);
  while (handle < MAX_KEYS && table[handle] != NULL) ++handle;
  if (handle < MAX_KEYS) table[handle] = shared;
  pthread_mutex_unlock(&table_lock);
  return handle < MAX_KEYS ? handle : -ENOMEM;
}

static struct shared_key* acquire(uint32_t handle) {
  if (handle >= MAX_KEYS) return NULL;
  pthread_mutex_lock(&table_lock);
  struct shared_key* shared = table[handle];
  /* A fork waits for privcalls to end, so nobody is using the key when its process changes. */
  if (shared != NULL && shared->process != getpid()) {
    if (key_renew_blinding(&shared->key) == 0) {
      shared->process = getpid();
    } else {
      shared = NULL;
    }
  }
  if (shared != NULL) ++shared->references;
  pthread_mutex_unlock(&table_lock);
  return shared;
}

static void forget(struct bytes secret) { OPENSSL_clear_free((void*)secret.data, secret.size); }

/* Whatever the result, the contents are the caller's to forget. */
static int read_file(int descriptor, struct bytes* contents) {
  uint8_t* file = malloc(SIGNER_MAX_FILE + 1);
  *contents = (struct bytes){file, 0};
  if (file == NULL) return -ENOMEM;
  ssize_t count = 1;
  while (count > 0 && contents->size <= SIGNER_MAX_FILE) {
    count = read(descriptor, file + contents->size, SIGNER_MAX_FILE + 1 - contents->size);
    if (count > 0) contents->size += (size_t)count;
  }
  if (sealed) return -SIGNER_SEALED;
  return count < 0 ? -errno : contents->size > SIGNER_MAX_FILE ? -SIGNER_FILE_TOO_BIG : 0;
}

/* Spaces belong to a passphrase, so only the line's end is dropped. */
static int parse_with_each_line(struct key* key, struct bytes file, const struct bytes* lines) {
  struct bytes rest = *lines;
  int problem = 0;
  do {
    struct bytes line = rest;
    take_line(&rest);
    line = until(line, rest.data);
    if (ends_with(line, "\n")) --line.size;
    if (ends_with(line, "\r")) --line.size;
    problem = key_parse(key, file, &line);
  } while (problem == -SIGNER_WRONG_PASSPHRASE && rest.size > 0);
  return problem;
}

typedef int key_parser(struct key* key, struct bytes file, const struct bytes* secret);

static long load(int descriptor, privbox_user_ptr public_out, key_parser* parse,
                 const struct bytes* secret) {
  if (sealed) return -SIGNER_SEALED;
  struct shared_key* shared = calloc(1, sizeof *shared);
  if (shared == NULL) return -ENOMEM;
  shared->references = 1;
  shared->process = getpid();
  struct bytes file;
  long result = read_file(descriptor, &file);
  if (result == 0) result = parse(&shared->key, file, secret);
  forget(file);
  struct signer_public_key public_key;
  if (result == 0) result = key_publish(&shared->key, &public_key);
  if (result == 0) result = privbox_copy_out(public_out, &public_key, sizeof public_key);
  if (result == 0) result = add(shared);
  if (result < 0) release(shared);
  return result;
}

PRIVCALL_DEFINE(SIGNER_LOAD, int, descriptor, privbox_user_ptr, public_out) {
  return load(descriptor, public_out, key_parse, NULL);
}

PRIVCALL_DEFINE(SIGNER_LOAD_WITH_FILE, int, descriptor, privbox_user_ptr, public_out, int,
                passphrases) {
  if (sealed) return -SIGNER_SEALED;
  struct bytes lines;
  long result = read_file(passphrases, &lines);
  if (result == 0) {
    result = load(descriptor, public_out, parse_with_each_line, &lines);
  } else if (result != -SIGNER_SEALED && result != -ENOMEM) {
    result = -SIGNER_BAD_PASSPHRASE_FILE;
  }
  forget(lines);
  return result;
}

PRIVCALL_DEFINE(SIGNER_LOAD_WITH_TEXT, int, descriptor, privbox_user_ptr, public_out,
                privbox_user_ptr, text_in, size_t, size) {
  uint8_t text[SIGNER_MAX_PASSPHRASE];
  if (size > sizeof text) return -SIGNER_BAD_REQUEST;
  long result = privbox_copy_in(text, text_in, size);
  if (result == 0) result = load(descriptor, public_out, key_parse, &(struct bytes){text, size});
  OPENSSL_cleanse(text, sizeof text);
  return result;
}

PRIVCALL_DEFINE(SIGNER_IS_SEALED) { return sealed; }

PRIVCALL_DEFINE(SIGNER_FREE, uint32_t, handle) {
  if (handle >= MAX_KEYS) return -SIGNER_BAD_REQUEST;
  pthread_mutex_lock(&table_lock);
  struct shared_key* shared = table[handle];
  table[handle] = NULL;
  pthread_mutex_unlock(&table_lock);
  if (shared == NULL) return -SIGNER_BAD_REQUEST;
  release(shared);
  return 0;
}

static long sign(const struct signer_request* request, const uint8_t* input, size_t size,
                 privbox_user_ptr out, size_t room) {
  /* The flag is what refuses a load, also on a kernel that knows of no seal. */
  if (request->seal != 0 && !atomic_exchange(&sealed, 1)) privbox_seal();
  struct shared_key* shared = acquire(request->handle);
  if (shared == NULL) return -SIGNER_BAD_REQUEST;
  uint8_t signature[SIGNER_MAX_BYTES];
  const int length = key_sign(&shared->key, request, input, size, signature);
  release(shared);
  if (length < 0) return length;
  if ((size_t)length > room) return -SIGNER_BAD_REQUEST;
  signing_level = privbox_privilege_level();
  return privbox_copy_out(out, signature, (size_t)length) == 0 ? length : -EFAULT;
}

/* The input is copied once. Ed25519 reads it twice, and a change between would reveal the key. */
PRIVCALL_DEFINE(SIGNER_SIGN, privbox_user_ptr, request_in, privbox_user_ptr, input_in, size_t, size,
                privbox_user_ptr, out, size_t, room) {
  if (size > SIGNER_MAX_MESSAGE) return -SIGNER_BAD_REQUEST;
  uint8_t* input = malloc(size + 1);
  if (input == NULL) return -ENOMEM;
  struct signer_request request;
  long result = privbox_copy_in(&request, request_in, sizeof request);
  if (result == 0 && size > 0) result = privbox_copy_in(input, input_in, size);
  if (result == 0) result = sign(&request, input, size, out, room);
  free(input);
  return result;
}

PRIVCALL_DEFINE(SIGNER_PRIVILEGE_LEVEL) { return signing_level; }
