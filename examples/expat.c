// SPDX-License-Identifier: MIT
// Prints the outline of the XML on its standard input. expat parses it in a domain, and calls back.
#include <err.h>
#include <errno.h>
#include <expat.h>
#include <privbox/domain.h>
#include <stdio.h>

// The program does not link expat. These lead to the copy in the domain.
PRIVBOX_DOMAIN_GATE(create_parser, "XML_ParserCreate", XML_Parser, const XML_Char*);
PRIVBOX_DOMAIN_GATE(set_element_handlers, "XML_SetElementHandler", void, XML_Parser,
                    XML_StartElementHandler, XML_EndElementHandler);
PRIVBOX_DOMAIN_GATE(set_text_handler, "XML_SetCharacterDataHandler", void, XML_Parser,
                    XML_CharacterDataHandler);
PRIVBOX_DOMAIN_GATE(parse, "XML_Parse", enum XML_Status, XML_Parser, const char*, int, int);
PRIVBOX_DOMAIN_GATE(get_error, "XML_GetErrorCode", enum XML_Error, XML_Parser);
PRIVBOX_DOMAIN_GATE(get_line, "XML_GetCurrentLineNumber", XML_Size, XML_Parser);
PRIVBOX_DOMAIN_GATE(describe_error, "XML_ErrorString", const XML_LChar*, enum XML_Error);

// expat calls the first name of each, and the host runs the second.
PRIVBOX_DOMAIN_CALLBACK(on_start, print_element, void, void*, const XML_Char*, const XML_Char**);
PRIVBOX_DOMAIN_CALLBACK(on_end, end_element, void, void*, const XML_Char*);
PRIVBOX_DOMAIN_CALLBACK(on_text, count_text, void, void*, const XML_Char*, int);

enum { DEEPEST_INDENT = 40, PIECE = 1 << 16 };

// expat's own user data would come from the domain, so this is the callbacks' context.
struct outline {
  struct privbox_domain* domain;
  int depth;
  unsigned long text_bytes;
};

static void check(int result) {
  if (result != 0) errx(result == -EOPNOTSUPP ? 77 : 1, "%s", privbox_domain_error());
}

static void print_text(struct privbox_domain* domain, const char* before, privbox_domain_ptr text) {
  char copy[256];
  const int error = privbox_domain_read_text(domain, copy, text, sizeof copy);
  printf("%s%s", before, error == 0 ? copy : "...");
}

static void print_element(void* context, privbox_domain_ptr user, privbox_domain_ptr name,
                          privbox_domain_ptr attributes) {
  (void)user;
  struct outline* outline = context;
  printf("%*s", 2 * (outline->depth < DEEPEST_INDENT ? outline->depth : DEEPEST_INDENT), "");
  ++outline->depth;
  print_text(outline->domain, "", name);
  for (int is_value = 0;; is_value = !is_value) {
    privbox_domain_ptr text;
    check(privbox_domain_read(outline->domain, &text, attributes, sizeof text));
    if (text.address == 0) break;
    print_text(outline->domain, is_value ? "=" : " ", text);
    attributes.address += sizeof text;
  }
  putchar('\n');
}

// A parser that has been taken over can call these in any order.
static void end_element(void* context, privbox_domain_ptr user, privbox_domain_ptr name) {
  (void)user, (void)name;
  struct outline* outline = context;
  if (outline->depth > 0) --outline->depth;
}

static void count_text(void* context, privbox_domain_ptr user, privbox_domain_ptr text, int size) {
  (void)user, (void)text;
  ((struct outline*)context)->text_bytes += (unsigned)size;
}

static void report_error(struct privbox_domain* domain, XML_Parser parser) {
  enum XML_Error error = XML_ERROR_NONE;
  XML_Size line = 0;
  const XML_LChar* theirs = NULL;
  char text[256];
  check(get_error(domain, &error, parser));
  check(get_line(domain, &line, parser));
  check(describe_error(domain, &theirs, error));
  check(privbox_domain_read_text(domain, text, PRIVBOX_DOMAIN_PTR(theirs), sizeof text));
  errx(1, "line %lu: %s", line, text);
}

int main(void) {
  struct privbox_domain* domain = NULL;
  check(privbox_domain_create(&domain, NULL));
  check(privbox_domain_load(domain, "libexpat.so.1"));

  struct outline outline = {domain, 0, 0};
  check(PRIVBOX_DOMAIN_ALLOW(domain, on_start, &outline));
  check(PRIVBOX_DOMAIN_ALLOW(domain, on_end, &outline));
  check(PRIVBOX_DOMAIN_ALLOW(domain, on_text, &outline));

  XML_Parser parser = NULL;
  check(create_parser(domain, &parser, NULL));
  char* piece = privbox_domain_allocate(domain, PIECE);
  if (parser == NULL || piece == NULL) errx(1, "the domain has no memory");
  check(set_element_handlers(domain, NULL, parser, on_start, on_end));
  check(set_text_handler(domain, NULL, parser, on_text));

  for (int is_last = 0; !is_last;) {
    const int size = (int)fread(piece, 1, PIECE, stdin);
    if (ferror(stdin)) err(1, "cannot read the input");
    is_last = size < PIECE;
    enum XML_Status status = XML_STATUS_ERROR;
    check(parse(domain, &status, parser, piece, size, is_last));
    if (status != XML_STATUS_OK) report_error(domain, parser);
  }
  printf("%lu bytes of text\n", outline.text_bytes);
  privbox_domain_destroy(domain);
  return 0;
}
