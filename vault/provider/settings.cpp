// SPDX-License-Identifier: MIT
#include "settings.hpp"

#include <openssl/conf.h>
#include <openssl/err.h>
#include <openssl/params.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "../../base/yes_or_no.hpp"
#include "provider.hpp"

namespace privbox::provider {
namespace {

constexpr const char* kUnprotected = "unprotected_for_development";
constexpr const char* kSeal = "seal_at_first_signature";
constexpr const char* kPassphraseFile = "passphrase_file";
constexpr std::array<std::string_view, 4> kOpenSslsOwn = {"activate", "identity", "module",
                                                          "soft_load"};

// OpenSSL drops what comes before the first dot of a provider's name, and of its own settings.
std::string_view without_prefix(std::string_view name) { return name.substr(name.find('.') + 1); }

std::vector<const CONF_VALUE*> entries_in(const CONF* file, const char* section) {
  const auto* stack = section != nullptr ? NCONF_get_section(file, section) : nullptr;
  std::vector<const CONF_VALUE*> entries;
  entries.reserve(std::max(sk_CONF_VALUE_num(stack), 0));
  for (int at = 0; at < sk_CONF_VALUE_num(stack); ++at) {
    entries.push_back(sk_CONF_VALUE_value(stack, at));
  }
  return entries;
}

// A program may start from a name of its own in place of openssl_conf, so each name is followed.
std::vector<const char*> sections_of(const CONF* file, std::string_view provider) {
  std::vector<const char*> sections;
  for (const auto* start : entries_in(file, "default")) {
    for (const auto* entry : entries_in(file, NCONF_get_string(file, start->value, "providers"))) {
      const char* identity = NCONF_get_string(file, entry->value, "identity");
      if (provider == (identity != nullptr ? identity : without_prefix(entry->name))) {
        sections.push_back(entry->value);
      }
    }
  }
  return sections;
}

bool is_known(std::string_view name) {
  return name == kUnprotected || name == kSeal || name == kPassphraseFile ||
         std::ranges::count(kOpenSslsOwn, without_prefix(name)) != 0;
}

void free_text(char* text) { OPENSSL_free(text); }

// OpenSSL answers only for names that it is asked, so a misspelt one takes a look at the file.
std::string complaint_about_names(const char* provider, OSSL_LIB_CTX* library) {
  const Owned<char, free_text> path(CONF_get1_default_config_file());
  const Owned<CONF, NCONF_free> file(NCONF_new_ex(library, nullptr));
  std::error_code ignored;
  if (!path || !file || !std::filesystem::is_regular_file(path.get(), ignored)) return "";
  ERR_set_mark();
  const bool loaded = NCONF_load(file.get(), path.get(), nullptr) > 0;
  const auto sections = loaded ? sections_of(file.get(), provider) : std::vector<const char*>();
  ERR_pop_to_mark();
  for (const char* section : sections) {
    for (const auto* entry : entries_in(file.get(), section)) {
      if (is_known(entry->name)) continue;
      return std::string(path.get()) + " has the unknown setting " + entry->name +
             ". The provider takes " + kPassphraseFile + ", " + kSeal + " and " + kUnprotected;
    }
  }
  return "";
}

}  // namespace

Settings read_settings(const OSSL_CORE_HANDLE* core, OSSL_FUNC_core_get_params_fn* get,
                       OSSL_LIB_CTX* library) {
  const auto value_of = [&](const char* name, const char* otherwise) {
    OSSL_PARAM list[] = {OSSL_PARAM_utf8_ptr(name, &otherwise, 0), OSSL_PARAM_END};
    get(core, list);
    return otherwise;
  };
  Settings settings;
  settings.complaint =
      complaint_about_names(value_of(OSSL_PROV_PARAM_CORE_PROV_NAME, "privbox"), library);
  const auto is_on = [&](const std::string& name) {
    const char* text = value_of(name.c_str(), "no");
    const auto on = base::yes_or_no(text);
    if (!on) settings.complaint = name + " cannot be '" + text + "'. " + base::kYesOrNoRemedy;
    return on.value_or(false);
  };
  settings.unprotected = is_on(kUnprotected);
  settings.seals = is_on(kSeal);
  settings.passphrase_file = value_of(kPassphraseFile, "");
  return settings;
}

}  // namespace privbox::provider
