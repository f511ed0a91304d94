// SPDX-License-Identifier: MIT
// The provider, through OpenSSL's interface. The default provider makes the keys and checks the
// signatures.
#include <gmock/gmock.h>
#include <openssl/encoder.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/pkcs12.h>
#include <openssl/provider.h>
#include <openssl/ssl.h>
#include <openssl/store.h>
#include <openssl/ui.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <regex>
#include <thread>

#include "support.hpp"

namespace {

using testing::HasSubstr;
using Key = std::shared_ptr<EVP_PKEY>;
using Settings = std::map<std::string, std::string>;

const std::filesystem::path directory =
    std::filesystem::temp_directory_path() / ("privbox-provider-" + std::to_string(getpid()));

std::string write_file(const std::string& name, const std::string& contents) {
  std::ofstream(directory / name, std::ios::binary) << contents;
  return directory / name;
}

constexpr const char* kUsualOrder = "default = usual\nprivbox = privbox\n";

std::string configure(const std::string& more, const std::string& order = kUsualOrder) {
  const std::string settings = "openssl_conf = start\n[start]\nproviders = list\n[list]\n" + order +
                               "[usual]\nactivate = 1\n[privbox]\nactivate = 1\nmodule = " PROVIDER
                               "\n";
  const char* protection = expected_level() == 2 ? "" : "unprotected_for_development = yes\n";
  return write_file("openssl.cnf", settings + protection + more);
}

// For a child process.
void start_over(const std::string& more, const std::string& order = kUsualOrder) {
  OSSL_LIB_CTX* library = OSSL_LIB_CTX_new();
  ASSERT_EQ(OSSL_LIB_CTX_load_config(library, configure(more, order).c_str()), 1);
  OSSL_LIB_CTX_set0_default(library);
}

template <class Write>
std::string capture(Write write) {
  const std::shared_ptr<BIO> bio(BIO_new(BIO_s_mem()), BIO_free);
  write(bio.get());
  char* data = nullptr;
  const long size = BIO_get_mem_data(bio.get(), &data);
  return {data, data + size};
}

std::string errors() { return capture(ERR_print_errors); }

// "RSA", "ED25519", "ED448", or a curve.
Key original(const std::string& kind) {
  static std::map<std::string, Key> keys;
  Key& key = keys[kind];
  if (!key) {
    key.reset(kind == "RSA"            ? EVP_RSA_gen(2048)
              : kind.starts_with("ED") ? EVP_PKEY_Q_keygen(nullptr, nullptr, kind.c_str())
                                       : EVP_EC_gen(kind.c_str()),
              EVP_PKEY_free);
  }
  return key;
}

std::string encode(const Key& key, const char* format = "PEM",
                   const char* structure = "PrivateKeyInfo", bool encrypted = false) {
  const std::shared_ptr<OSSL_ENCODER_CTX> encoder(
      OSSL_ENCODER_CTX_new_for_pkey(key.get(), EVP_PKEY_KEYPAIR, format, structure, nullptr),
      OSSL_ENCODER_CTX_free);
  if (encrypted) {
    OSSL_ENCODER_CTX_set_cipher(encoder.get(), "AES-128-CBC", nullptr);
    OSSL_ENCODER_CTX_set_passphrase(encoder.get(), reinterpret_cast<const unsigned char*>("word"),
                                    4);
  }
  return capture([&](BIO* bio) { OSSL_ENCODER_to_bio(encoder.get(), bio); });
}

Key load_path(const std::string& path, const char* passphrase = nullptr) {
  static const std::shared_ptr<UI_METHOD> asker(UI_UTIL_wrap_read_pem_callback(PEM_def_callback, 0),
                                                UI_destroy_method);
  const std::shared_ptr<OSSL_STORE_CTX> store(
      OSSL_STORE_open(("privbox:" + path).c_str(), passphrase != nullptr ? asker.get() : nullptr,
                      const_cast<char*>(passphrase), nullptr, nullptr),
      OSSL_STORE_close);
  const std::shared_ptr<OSSL_STORE_INFO> found(store ? OSSL_STORE_load(store.get()) : nullptr,
                                               OSSL_STORE_INFO_free);
  return {found ? OSSL_STORE_INFO_get1_PKEY(found.get()) : nullptr, EVP_PKEY_free};
}

Key load(const std::string& contents, const char* passphrase = nullptr) {
  return load_path(write_file("key", contents), passphrase);
}

Key read_pem(BIO* bio) {
  Key key(PEM_read_bio_PrivateKey(bio, nullptr, nullptr, nullptr), EVP_PKEY_free);
  BIO_free(bio);
  return key;
}

Key read_pem(const std::string& text) {
  return read_pem(BIO_new_mem_buf(text.data(), text.size()));
}

std::string each_line(const std::string& text, const std::string& replacement) {
  return std::regex_replace(text, std::regex("(.*)\n"), replacement);
}

std::string refusal(const std::string& contents, const char* passphrase = nullptr) {
  return load(contents, passphrase) ? "it loaded" : errors();
}

std::shared_ptr<X509> certificate(const Key& signer) {
  std::shared_ptr<X509> made(X509_new(), X509_free);
  X509_gmtime_adj(X509_getm_notBefore(made.get()), 0);
  X509_gmtime_adj(X509_getm_notAfter(made.get()), 3600);
  X509_set_pubkey(made.get(), signer.get());
  EXPECT_GT(X509_sign(made.get(), signer.get(), nullptr), 0) << errors();
  return made;
}

template <class Begin>
std::shared_ptr<EVP_MD_CTX> start(Begin begin, const Key& key, const char* digest,
                                  const Settings& settings) {
  std::shared_ptr<EVP_MD_CTX> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_PKEY_CTX* options = nullptr;
  if (begin(state.get(), &options, digest, nullptr, nullptr, key.get(), nullptr) <= 0) return {};
  for (const auto& [name, value] : settings) {
    if (EVP_PKEY_CTX_ctrl_str(options, name.c_str(), value.c_str()) <= 0) return {};
  }
  return state;
}

constexpr unsigned char kMessage[] = "a message";

std::vector<unsigned char> sign(const Key& key, const char* digest = nullptr,
                                const Settings& settings = {}) {
  const auto state = start(EVP_DigestSignInit_ex, key, digest, settings);
  std::size_t size = 0;
  if (!state || !EVP_DigestSign(state.get(), nullptr, &size, kMessage, sizeof kMessage)) return {};
  std::vector<unsigned char> signature(size);
  if (!EVP_DigestSign(state.get(), signature.data(), &size, kMessage, sizeof kMessage)) return {};
  signature.resize(size);
  return signature;
}

testing::AssertionResult signs_as(const Key& key, const Key& expected, const char* digest = nullptr,
                                  const Settings& settings = {}) {
  if (!key) return testing::AssertionFailure() << "no key: " << errors();
  const auto signature = sign(key, digest, settings);
  const auto state = start(EVP_DigestVerifyInit_ex, expected, digest, settings);
  if (!state || EVP_DigestVerify(state.get(), signature.data(), signature.size(), kMessage,
                                 sizeof kMessage) != 1) {
    return testing::AssertionFailure() << errors();
  }
  return testing::AssertionSuccess();
}

int signing_level(const Key& key) {
  int level = -1;
  EVP_PKEY_get_int_param(key.get(), "privbox-signing-level", &level);
  return level;
}

TEST(Provider, LoadsEveryForm) {
  for (const std::string kind : {"RSA", "P-256", "ED25519"}) {
    const Key key = original(kind);
    const auto issued = certificate(key);
    const auto pem = capture([&](BIO* bio) { PEM_write_bio_X509(bio, issued.get()); });
    const auto der = capture([&](BIO* bio) { i2d_X509_bio(bio, issued.get()); });
    for (const char* structure : {"PrivateKeyInfo", "type-specific"}) {
      if (kind == "ED25519" && structure[0] == 't') continue;
      const std::string text = encode(key, "PEM", structure);
      const std::string binary = encode(key, "DER", structure);
      for (const std::string& file :
           {text, binary, pem + text, text + pem, der + binary, binary + der,
            "Bag Attributes\n" + text, text.substr(0, text.size() - 1),
            std::regex_replace(pem + text, std::regex("\n"), "\r\n")}) {
        EXPECT_TRUE(signs_as(load(file), key)) << kind << ' ' << structure;
      }
    }
  }
}

TEST(Provider, FindsTheKeyThatOpenSslFinds) {
  const std::string text = encode(original("P-256"));
  const std::string old = encode(original("ED25519"));
  const std::string mark = "\xef\xbb\xbf";
  const std::string remarked = "# " + old;
  for (const std::string& file :
       {each_line(old, "#$1\n") + text, each_line(old, "  $1\n") + text, remarked + text,
        "Keep the -----BEGIN line\n" + text, "-----BEGIN PRIVATE KEY----- is next\n" + text,
        mark + text, each_line(text, "$1 \t\n"), each_line(text, "$1\xc2\xa0\r\n"), text + old,
        std::regex_replace(old, std::regex("PRIVATE"), "OPENSSH PRIVATE") + text}) {
    EXPECT_TRUE(signs_as(read_pem(file), original("P-256"))) << file;
    EXPECT_TRUE(signs_as(load(file), original("P-256"))) << file;
  }
}

TEST(Provider, TakesAnUntidyKeyIfThereIsNoOther) {
  const std::string text = encode(original("P-256"));
  for (const std::string& file : {each_line(text, "\t $1\n"), each_line(text, "$1 "),
                                  each_line(text, "$1\r"), "-----END CERTIFICATE-----" + text}) {
    EXPECT_TRUE(signs_as(load(file), original("P-256"))) << file;
  }
}

TEST(Provider, NamesAFormThatItDoesNotRead) {
  const Key key = original("P-256");
  const std::string text = encode(key);
  EXPECT_THAT(refusal(each_line(text, "# $1\n")), HasSubstr("commented out or quoted"));
  EXPECT_THAT(refusal("{\"key\": \"" + each_line(text, "$1\\n")), HasSubstr("or quoted"));
  EXPECT_THAT(refusal(std::regex_replace(text, std::regex("PRIVATE"), "OPENSSH PRIVATE")),
              HasSubstr("ssh-keygen"));
  std::string wide = "\xff\xfe";
  for (const char letter : text) wide += {letter, '\0'};
  EXPECT_THAT(refusal(wide), HasSubstr("UTF-16"));
  const std::shared_ptr<PKCS12> bundle(
      PKCS12_create("", nullptr, key.get(), nullptr, nullptr, -1, -1, 1, 1, 0), PKCS12_free);
  EXPECT_THAT(refusal(capture([&](BIO* bio) { i2d_PKCS12_bio(bio, bundle.get()); })),
              HasSubstr("PKCS#12"));
}

TEST(Provider, NamesWhatIsWrongWithAFile) {
  for (const char* kind : {"RSA", "P-256"}) {
    const Key key = original(kind);
    const std::string text = encode(key);
    std::string binary = encode(key, "DER", "type-specific");
    EXPECT_THAT(refusal(encode(key, "PEM", "PrivateKeyInfo", true)), HasSubstr("is encrypted"));
    EXPECT_THAT(refusal(encode(key, "DER", "PrivateKeyInfo", true)), HasSubstr("is encrypted"));
    EXPECT_THAT(refusal(encode(key, "PEM", "type-specific", true)), HasSubstr("is encrypted"));
    EXPECT_THAT(refusal(text.substr(0, 100)), HasSubstr("damaged: its PEM"));
    EXPECT_THAT(refusal(std::string(text).replace(40, 1, "*")), HasSubstr("damaged: its PEM"));
    EXPECT_THAT(refusal(std::string(text).erase(40, 8)), HasSubstr("damaged: its DER"));
    EXPECT_THAT(refusal(binary.substr(0, 60)), HasSubstr("damaged: its DER"));
    binary[20] ^= 1;
    EXPECT_THAT(refusal(binary), HasSubstr("parts disagree"));
    const auto public_only = capture([&](BIO* bio) { PEM_write_bio_PUBKEY(bio, key.get()); });
    EXPECT_THAT(refusal(public_only), HasSubstr("holds no private key"));
  }
  const Key spelled_out(EVP_PKEY_dup(original("P-256").get()), EVP_PKEY_free);
  EVP_PKEY_set_utf8_string_param(spelled_out.get(), "encoding", "explicit");
  EXPECT_THAT(refusal(encode(spelled_out)), HasSubstr("named curve"));
  EXPECT_THAT(refusal(encode(spelled_out, "PEM", "type-specific")), HasSubstr("named curve"));
  EXPECT_THAT(refusal(""), HasSubstr("holds no private key"));
  EXPECT_THAT(refusal(encode(original("ED448"))), HasSubstr("type is unsupported"));
  EXPECT_THAT(refusal(std::string((1 << 20) + 1, 'x')), HasSubstr("larger than 1 MiB"));
  EXPECT_FALSE(load_path(directory / "%s%n"));
  EXPECT_THAT(errors(), HasSubstr("%s%n: No such file"));
  EXPECT_FALSE(load_path(directory));
  EXPECT_THAT(errors(), HasSubstr("Is a directory"));
}

// Takes the scheme. The passphrase is "word".
std::string encrypt(const Key& key, X509_ALGOR* scheme) {
  const std::shared_ptr<PKCS8_PRIV_KEY_INFO> clear(EVP_PKEY2PKCS8(key.get()),
                                                   PKCS8_PRIV_KEY_INFO_free);
  const std::shared_ptr<X509_SIG> envelope(PKCS8_set0_pbe("word", 4, clear.get(), scheme),
                                           X509_SIG_free);
  EXPECT_TRUE(envelope) << errors();
  return capture([&](BIO* bio) { i2d_PKCS8_bio(bio, envelope.get()); });
}

X509_ALGOR* pbes2(const EVP_CIPHER* cipher, int hmac = NID_hmacWithSHA256, int iterations = 3) {
  return PKCS5_pbe2_set_iv(cipher, iterations, nullptr, 0, nullptr, hmac);
}

std::string encrypt_traditionally(const Key& key, const EVP_CIPHER* cipher,
                                  std::string passphrase = "word") {
  return capture([&](BIO* bio) {
    PEM_write_bio_PrivateKey_traditional(bio, key.get(), cipher, nullptr, 0, nullptr,
                                         passphrase.data());
  });
}

TEST(Provider, DecryptsEveryForm) {
  for (const char* kind : {"RSA", "P-256", "ED25519"}) {
    for (const char* format : {"PEM", "DER"}) {
      const Key key = load(encode(original(kind), format, "PrivateKeyInfo", true), "word");
      EXPECT_TRUE(signs_as(key, original(kind))) << kind << ' ' << format;
      EXPECT_EQ(signing_level(key), expected_level());
    }
  }
  const Key key = original("P-256");
  for (const auto* cipher :
       {EVP_aes_128_cbc(), EVP_aes_192_cbc(), EVP_aes_256_cbc(), EVP_des_ede3_cbc()}) {
    SCOPED_TRACE(EVP_CIPHER_get0_name(cipher));
    for (const int hmac : {NID_hmacWithSHA1, NID_hmacWithSHA224, NID_hmacWithSHA256,
                           NID_hmacWithSHA384, NID_hmacWithSHA512}) {
      EXPECT_TRUE(signs_as(load(encrypt(key, pbes2(cipher, hmac)), "word"), key)) << hmac;
    }
    EXPECT_TRUE(signs_as(load(encrypt_traditionally(key, cipher), "word"), key));
  }
  const std::string text = encrypt_traditionally(original("RSA"), EVP_aes_256_cbc());
  EXPECT_TRUE(signs_as(load(each_line(text, "$1\r\n"), "word"), original("RSA")));
}

TEST(Provider, NamesWhatIsWrongWithAnEncryptedKey) {
  const Key key = original("P-256");
  const std::string text = encrypt_traditionally(key, EVP_aes_128_cbc());
  std::string binary = encrypt(key, pbes2(EVP_aes_256_cbc(), NID_hmacWithSHA256, 0x10000));
  for (const std::string& file : {text, encrypt(key, pbes2(EVP_des_ede3_cbc()))}) {
    EXPECT_THAT(refusal(file), HasSubstr("the program gave no passphrase"));
    EXPECT_THAT(refusal(file, "Word"), HasSubstr("the passphrase is wrong"));
  }
  const std::string count("\x02\x03\x01\0\0", 5);
  binary[binary.find(count) + 2] = '\xff';
  for (const std::string& file :
       {binary, encrypt(key, pbes2(EVP_camellia_128_cbc())),
        encrypt_traditionally(key, EVP_camellia_128_cbc()),
        encrypt(key, PKCS5_pbe2_set_scrypt(EVP_aes_128_cbc(), nullptr, 0, nullptr, 16, 1, 1)),
        encrypt(key, PKCS5_pbe_set(NID_pbe_WithSHA1And3_Key_TripleDES_CBC, 1, nullptr, 0))}) {
    EXPECT_THAT(refusal(file), HasSubstr("encryption is unsupported"));
  }
  EXPECT_THAT(refusal(std::string(text).erase(text.find("CBC,") + 4, 1), "word"),
              HasSubstr("damaged: its PEM"));
  EXPECT_THAT(refusal(std::string(text).erase(text.find("\n\n") + 2, 4), "word"),
              HasSubstr("damaged: its DER"));
}

TEST(Provider, TakesPassphrasesFromAFile) {
  const Key key = original("P-256");
  const auto under = [&](const char* passphrase) {
    return encrypt_traditionally(key, EVP_aes_128_cbc(), passphrase);
  };
  in_child([&] {
    const std::string path = directory / "passphrases";
    start_over("passphrase_file = " + path + "\n");
    EXPECT_TRUE(load(encode(key))) << errors();
    EXPECT_THAT(refusal(under("word")), HasSubstr("passphrase_file " + path + ": No such file"));
    write_file("passphrases", "word\r\n\n two words \nlast");
    for (const char* passphrase : {"word", " two words ", "last"}) {
      EXPECT_TRUE(signs_as(load(under(passphrase)), key)) << passphrase;
    }
    EXPECT_THAT(refusal(under("two words")), HasSubstr("no passphrase in " + path + " is right"));
    write_file("passphrases", std::string((1 << 20) + 1, 'x'));
    EXPECT_THAT(refusal(under("word")), HasSubstr("of up to 1 MiB"));
  });
}

// A fault would wipe every key, so no damage may cause one.
TEST(Provider, SurvivesDamageToAnyByte) {
  for (const char* kind : {"RSA", "P-256", "ED25519"}) {
    const std::string whole = encode(original(kind), "DER");
    const std::size_t stride = whole.size() / (expected_level() == 2 ? 6 : 40);
    for (std::size_t at = 0; at < whole.size();
         at += at < 48 && expected_level() == 3 ? 1 : stride) {
      std::string damaged = whole;
      damaged[at] ^= static_cast<char>(1 << at % 8);
      ASSERT_THAT(refusal(damaged), testing::Not(HasSubstr("wiped"))) << kind << ' ' << at;
    }
    EXPECT_TRUE(signs_as(load(whole), original(kind)));
  }
}

TEST(Provider, SurvivesDamageToAnyByteOfAnEncryptedKey) {
  const Key key = original("ED25519");
  for (const std::string& whole : {encrypt(key, pbes2(EVP_aes_128_cbc())),
                                   encrypt_traditionally(original("P-256"), EVP_des_ede3_cbc())}) {
    for (std::size_t at = 0; at < whole.size(); at += expected_level() == 2 ? 13 : 1) {
      std::string damaged = whole;
      damaged[at] ^= static_cast<char>(1 << at % 8);
      ASSERT_THAT(refusal(damaged, "word"), testing::Not(HasSubstr("wiped"))) << at;
    }
    EXPECT_TRUE(load(whole, "word")) << errors();
  }
}

TEST(Provider, SignsWithEachScheme) {
  const Key rsa = load(encode(original("RSA")));
  for (const char* digest : {"SHA1", "SHA224", "SHA256", "SHA384", "SHA512"}) {
    EXPECT_EQ(sign(rsa, digest), sign(original("RSA"), digest));
    for (const char* salt : {"digest", "max", "0", "17"}) {
      const Settings pss = {{"rsa_padding_mode", "pss"}, {"rsa_pss_saltlen", salt}};
      EXPECT_TRUE(signs_as(rsa, original("RSA"), digest, pss)) << digest << ' ' << salt;
    }
  }
  EXPECT_TRUE(signs_as(rsa, original("RSA"), "SHA3-256"));
  for (const char* curve :
       {"P-224", "P-256", "P-384", "P-521", "secp256k1", "brainpoolP256r1", "B-233"}) {
    EXPECT_TRUE(signs_as(load(encode(original(curve))), original(curve), "SHA384")) << curve;
  }
  EXPECT_EQ(sign(load(encode(original("ED25519")))), sign(original("ED25519")));
}

TEST(Provider, VerifiesAMessage) {
  const Settings pss = {{"rsa_padding_mode", "pss"}, {"rsa_pss_saltlen", "17"}};
  for (const char* kind : {"RSA", "P-256", "ED25519"}) {
    const Key key = load(encode(original(kind)));
    EXPECT_TRUE(signs_as(original(kind), key)) << kind;
    EXPECT_FALSE(signs_as(original("P-384"), key)) << kind;
    EXPECT_EQ(X509_verify(certificate(original(kind)).get(), key.get()), 1) << kind << errors();
  }
  const Key rsa = load(encode(original("RSA")));
  auto signature = sign(original("RSA"), "SHA384", pss);
  const auto verdict = [&](const Settings& settings) {
    const auto state = start(EVP_DigestVerifyInit_ex, rsa, "SHA384", settings);
    return state && EVP_DigestVerifyUpdate(state.get(), kMessage, 2) == 1 &&
           EVP_DigestVerifyUpdate(state.get(), kMessage + 2, sizeof kMessage - 2) == 1 &&
           EVP_DigestVerifyFinal(state.get(), signature.data(), signature.size()) == 1;
  };
  EXPECT_TRUE(verdict(pss)) << errors();
  EXPECT_FALSE(verdict({}));
  signature[9] ^= 1;
  EXPECT_FALSE(verdict(pss));
  ERR_clear_error();
}

TEST(Provider, VerifiesAndRecoversADigest) {
  const Key key = load(encode(original("RSA")));
  const auto signature = sign(key, "SHA256");
  std::vector<unsigned char> digest(signature.size());
  std::size_t size = digest.size();
  const std::shared_ptr<EVP_PKEY_CTX> owner(EVP_PKEY_CTX_new(key.get(), nullptr),
                                            EVP_PKEY_CTX_free);
  EVP_PKEY_CTX* check = owner.get();
  ASSERT_EQ(EVP_PKEY_verify_recover_init(check), 1);
  ASSERT_EQ(EVP_PKEY_CTX_set_signature_md(check, EVP_sha256()), 1);
  ASSERT_EQ(
      EVP_PKEY_verify_recover(check, digest.data(), &size, signature.data(), signature.size()), 1);
  ASSERT_EQ(EVP_PKEY_verify_init(check), 1);
  ASSERT_EQ(EVP_PKEY_CTX_set_signature_md(check, EVP_sha256()), 1);
  EXPECT_EQ(EVP_PKEY_verify(check, signature.data(), signature.size(), digest.data(), size), 1);
  digest[0] ^= 1;
  EXPECT_EQ(EVP_PKEY_verify(check, signature.data(), signature.size(), digest.data(), size), 0);
  ERR_clear_error();
}

TEST(Provider, DoesNothingElseWithAKey) {
  const Key key = load(encode(original("RSA")));
  EXPECT_EQ(EVP_PKEY_eq(key.get(), original("RSA").get()), 1);
  EXPECT_EQ(EVP_PKEY_eq(original("RSA").get(), key.get()), 1);
  EXPECT_EQ(errors(), "");
  EXPECT_EQ(encode(key), "");
  BIGNUM* secret = nullptr;
  EXPECT_EQ(EVP_PKEY_get_bn_param(key.get(), "d", &secret), 0);
  const std::shared_ptr<EVP_PKEY_CTX> operation(EVP_PKEY_CTX_new(key.get(), nullptr),
                                                EVP_PKEY_CTX_free);
  EXPECT_LE(EVP_PKEY_decrypt_init(operation.get()), 0);
  EXPECT_THAT(errors(), HasSubstr("stays in the vault"));
  EXPECT_TRUE(sign(key, "MD5").empty());
  EXPECT_TRUE(sign(key, "SHA256", {{"rsa_padding_mode", "x931"}}).empty());
  EXPECT_THAT(errors(), HasSubstr("v1.5 or PSS only"));
}

TEST(Provider, SignsFromThreads) {
  for (const char* kind : {"RSA", "P-256"}) {
    const Key expected = original(kind);
    const Key key = load(encode(expected));
    std::vector<std::jthread> threads(4);
    for (auto& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < 5; ++round) EXPECT_TRUE(signs_as(key, expected));
      });
    }
  }
}

TEST(Provider, AForkRepeatsNoNonce) {
  const Key key = load(encode(original("P-256")));
  const auto signature = [&] {
    const auto bytes = sign(key);
    return std::string(bytes.begin(), bytes.end());
  };
  in_child([&] { write_file("child", signature()); });
  std::ifstream file(directory / "child", std::ios::binary);
  const std::string childs(std::istreambuf_iterator<char>(file), {});
  EXPECT_GT(childs.size(), 64U);
  EXPECT_NE(childs, signature());
}

TEST(Provider, CanStopLoadingOnceItHasSigned) {
  const std::string file = encode(original("RSA"));
  const Key inherited = load(file);
  in_child([&] { EXPECT_TRUE(signs_as(inherited, original("RSA"))); });
  const std::map<std::string, bool> spellings = {{"yes", true}, {"TRUE", true}, {"1", true},
                                                 {"On", true},  {"no", false},  {"0", false}};
  for (const auto& spelling : spellings) {
    SCOPED_TRACE(spelling.first);
    in_child([&] {
      start_over("seal_at_first_signature = " + spelling.first + "\n");
      const Key key = load(file);
      ASSERT_TRUE(key && load(file)) << errors();
      EXPECT_FALSE(sign(key).empty());
      EXPECT_THAT(refusal(file),
                  HasSubstr(spelling.second ? "seal_at_first_signature is on" : "it loaded"));
      EXPECT_FALSE(sign(key).empty());
    });
  }
}

TEST(Provider, RefusesASettingThatItDoesNotUnderstand) {
  const std::string file = encode(original("P-256"));
  const Settings mistakes = {
      {"seal_at_first_signature = ys\n", "seal_at_first_signature cannot be 'ys'"},
      {"seal_at_first_signature =\n", "seal_at_first_signature cannot be ''"},
      {"unprotected_for_development = 2\n", "unprotected_for_development cannot be '2'"},
      {"seal_at_first_use = yes\n", "unknown setting seal_at_first_use"}};
  for (const auto& mistake : mistakes) {
    in_child([&] {
      start_over(mistake.first);
      EXPECT_THAT(refusal(file), HasSubstr(mistake.second));
    });
  }
}

TEST(Provider, FindsAnUnknownSettingUnderAProgramsOwnName) {
  const std::string file = encode(original("P-256"));
  in_child([&] {
    std::ifstream usual(configure("seal = yes\n"));
    const std::string text(std::istreambuf_iterator<char>(usual), {});
    const std::string path = write_file("openssl.cnf", "own" + text.substr(text.find('_')));
    OSSL_LIB_CTX* library = OSSL_LIB_CTX_new();
    ASSERT_EQ(CONF_modules_load_file_ex(library, path.c_str(), "own_conf", 0), 1);
    OSSL_LIB_CTX_set0_default(library);
    EXPECT_THAT(refusal(file), HasSubstr("unknown setting seal."));
  });
}

std::string stub_of(const std::string& path) {
  return capture([&](BIO* bio) {
    PEM_write_bio(bio, "PRIVBOX KEY PATH", "", reinterpret_cast<const unsigned char*>(path.data()),
                  path.size());
  });
}

Key read_listed_stub(const std::string& key_name) {
  const std::string stub = write_file("stub", stub_of(directory / key_name));
  write_file(key_name + ".stubs", "/elsewhere\n\nstub\n");
  return read_pem(BIO_new_file(stub.c_str(), "r"));
}

TEST(Provider, DecodesAListedStub) {
  for (const char* kind : {"RSA", "P-256", "ED25519"}) {
    write_file("a key", encode(original(kind)));
    const Key key = read_listed_stub("a key");
    EXPECT_TRUE(signs_as(key, original(kind)));
    EXPECT_EQ(signing_level(key), expected_level());
  }
  EXPECT_FALSE(read_listed_stub("missing"));
  EXPECT_THAT(errors(), HasSubstr("missing: No such file"));
}

// A worker that has dropped root can read neither the key nor its list.
TEST(Provider, NamesTheSealBeforeAnyOtherCause) {
  write_file("a key", encode(original("P-256")));
  in_child([] {
    start_over("seal_at_first_signature = yes\n");
    ASSERT_FALSE(sign(read_listed_stub("a key")).empty());
    EXPECT_FALSE(read_pem(stub_of(directory / "a key")));
    EXPECT_THAT(errors(), HasSubstr("the vault is sealed"));
    EXPECT_FALSE(load_path(directory / "missing"));
    EXPECT_THAT(errors(), HasSubstr("the vault is sealed"));
  });
}

TEST(Provider, RefusesTheSameStubAsAnUpload) {
  const std::string upload = stub_of(write_file("a key", encode(original("P-256"))));
  ASSERT_TRUE(read_listed_stub("a key")) << errors();
  EXPECT_FALSE(read_pem(upload));
  EXPECT_THAT(errors(), HasSubstr("is not listed in"));
  EXPECT_FALSE(read_pem(BIO_new_file(write_file("upload", upload).c_str(), "r")));
  EXPECT_THAT(errors(), HasSubstr("is not listed in"));
}

// The client checks the handshake's signature against the certificate, whoever issued that.
bool shakes_hands(const Key& key, int version, const char* groups = nullptr) {
  const std::shared_ptr<SSL_CTX> settings(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX_set_max_proto_version(settings.get(), version);
  const std::shared_ptr<SSL> client(SSL_new(settings.get()), SSL_free);
  const std::shared_ptr<SSL> server(SSL_new(settings.get()), SSL_free);
  if (groups != nullptr && SSL_set1_groups_list(client.get(), groups) != 1) return false;
  const auto issued = certificate(key);
  if (SSL_use_cert_and_key(server.get(), issued.get(), key.get(), nullptr, 1) != 1) return false;
  BIO* near = nullptr;
  BIO* far = nullptr;
  BIO_new_bio_pair(&near, 0, &far, 0);
  SSL_set_bio(client.get(), near, near);
  SSL_set_bio(server.get(), far, far);
  for (int flight = 0; flight < 3; ++flight) {
    SSL_connect(client.get());
    SSL_accept(server.get());
  }
  return SSL_is_init_finished(client.get()) && SSL_is_init_finished(server.get()) &&
         SSL_version(client.get()) == version;
}

TEST(Provider, SignsHandshakesAtItsLevel) {
  for (const char* kind : {"RSA", "P-256", "P-384", "ED25519"}) {
    for (const int version : {TLS1_2_VERSION, TLS1_3_VERSION}) {
      const Key key = load(encode(original(kind)));
      EXPECT_TRUE(shakes_hands(key, version)) << kind << ' ' << version << errors();
      EXPECT_EQ(signing_level(key), expected_level());
      EXPECT_EQ(X509_verify(certificate(key).get(), original(kind).get()), 1);
      EXPECT_EQ(errors(), "");
    }
  }
}

void expect_openssl_to_work() {
  const Key plain(EVP_EC_gen("P-256"), EVP_PKEY_free);
  ASSERT_TRUE(plain) << errors();
  EXPECT_TRUE(Key(EVP_RSA_gen(512), EVP_PKEY_free)) << errors();
  EXPECT_TRUE(Key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free)) << errors();
  const std::string text = encode(plain);
  EXPECT_EQ(encode(read_pem(text)), text);
  for (const int version : {TLS1_2_VERSION, TLS1_3_VERSION}) {
    EXPECT_TRUE(shakes_hands(plain, version, "P-256")) << version << errors();
    EXPECT_TRUE(shakes_hands(load(text), version, "P-256")) << version << errors();
  }
}

TEST(Provider, LeavesOtherKeysAloneInEitherOrder) {
  for (const char* order : {kUsualOrder, "privbox = privbox\ndefault = usual\n"}) {
    SCOPED_TRACE(order);
    in_child([&] {
      start_over("", order);
      expect_openssl_to_work();
    });
  }
}

TEST(Provider, YieldsToAProviderThatComesLater) {
  in_child([] {
    start_over("", "privbox = privbox\n");
    EXPECT_EQ(EVP_EC_gen("P-256"), nullptr);
    ERR_clear_error();
    ASSERT_NE(OSSL_PROVIDER_load(nullptr, "default"), nullptr);
    expect_openssl_to_work();
  });
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  umask(S_IWGRP | S_IWOTH);
  std::filesystem::create_directory(directory);
  setenv("OPENSSL_CONF", configure("").c_str(), 1);
  OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CONFIG, nullptr);
  const int status = RUN_ALL_TESTS();
  std::filesystem::remove_all(directory);
  return status;
}
