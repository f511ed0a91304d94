/* SPDX-License-Identifier: MIT */
/* A view of a part of a file, and ways to take it apart. */
#ifndef PRIVBOX_SIGNER_BYTES_H
#define PRIVBOX_SIGNER_BYTES_H

#include <openssl/asn1.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct bytes {
  const uint8_t* data;
  size_t size;
};

static inline const uint8_t* find(struct bytes text, const char* word) {
  return memmem(text.data, text.size, word, strlen(word));
}

static inline struct bytes from(struct bytes text, const uint8_t* start) {
  return (struct bytes){start, text.size - (size_t)(start - text.data)};
}

static inline struct bytes until(struct bytes text, const uint8_t* end) {
  return (struct bytes){text.data, (size_t)(end - text.data)};
}

static inline bool equals(struct bytes text, const char* word) {
  return text.size == strlen(word) && find(text, word) != NULL;
}

static inline bool starts_with(struct bytes text, const char* word) {
  return text.size >= strlen(word) && memcmp(text.data, word, strlen(word)) == 0;
}

static inline bool ends_with(struct bytes text, const char* word) {
  return text.size >= strlen(word) &&
         equals(from(text, text.data + text.size - strlen(word)), word);
}

/* Takes a line from the text. OpenSSL drops all but visible ASCII from its end. */
static inline struct bytes take_line(struct bytes* text) {
  const uint8_t* newline = find(*text, "\n");
  struct bytes line = newline != NULL ? until(*text, newline + 1) : *text;
  *text = from(*text, line.data + line.size);
  while (line.size > 0 && (int8_t)line.data[line.size - 1] <= ' ') --line.size;
  return line;
}

/* Takes a DER value with this universal tag, or takes nothing. */
static inline bool take_value(struct bytes* der, int wanted, struct bytes* contents) {
  const uint8_t* start = der->data;
  long size = 0;
  int tag = 0;
  int kind = 0;
  const int flags = ASN1_get_object(&start, &size, &tag, &kind, (long)der->size);
  if (flags != (wanted == V_ASN1_SEQUENCE ? V_ASN1_CONSTRUCTED : 0) || tag != wanted ||
      kind != V_ASN1_UNIVERSAL) {
    return false;
  }
  *der = from(*der, start + size);
  *contents = (struct bytes){start, (size_t)size};
  return true;
}

#endif
