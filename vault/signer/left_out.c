/* SPDX-License-Identifier: MIT */
/*
 * libcrypto's arithmetic refers to its engines, providers, error queue and I/O, and through them to
 * all the rest. Defining those names here keeps five sixths of the library out of the vault. This
 * file includes no OpenSSL header, since one body serves many signatures.
 */
#include <stdlib.h>
#include <sys/random.h>

static long nothing(void) { return 0; }
static long success(void) { return 1; }
static long unreachable(void) { abort(); }

#define DEFINE_AS(body, name) long name(void) __attribute__((alias(#body)))

DEFINE_AS(nothing, CRYPTO_free_ex_data);
DEFINE_AS(nothing, ENGINE_get_default_EC);
DEFINE_AS(nothing, ENGINE_get_default_RSA);
DEFINE_AS(nothing, ERR_add_error_data);
DEFINE_AS(nothing, ERR_new);
DEFINE_AS(nothing, ERR_peek_last_error);
DEFINE_AS(nothing, ERR_set_debug);
DEFINE_AS(nothing, ERR_set_error);
DEFINE_AS(nothing, EVP_MD_xof);
DEFINE_AS(nothing, err_clear_last_constant_time);

DEFINE_AS(success, CRYPTO_dup_ex_data);
DEFINE_AS(success, CRYPTO_new_ex_data);
DEFINE_AS(success, ENGINE_finish);
DEFINE_AS(success, ERR_clear_last_mark);
DEFINE_AS(success, ERR_pop_to_mark);
DEFINE_AS(success, ERR_set_mark);
DEFINE_AS(success, OPENSSL_init_crypto);

DEFINE_AS(unreachable, ASN1_parse_dump);
DEFINE_AS(unreachable, BIO_ctrl);
DEFINE_AS(unreachable, BIO_dump);
DEFINE_AS(unreachable, BIO_free);
DEFINE_AS(unreachable, BIO_gets);
DEFINE_AS(unreachable, BIO_new);
DEFINE_AS(unreachable, BIO_printf);
DEFINE_AS(unreachable, BIO_puts);
DEFINE_AS(unreachable, BIO_s_file);
DEFINE_AS(unreachable, BIO_snprintf);
DEFINE_AS(unreachable, BIO_write);
DEFINE_AS(unreachable, CRYPTO_get_ex_data);
DEFINE_AS(unreachable, CRYPTO_set_ex_data);
DEFINE_AS(unreachable, ENGINE_get_EC);
DEFINE_AS(unreachable, ENGINE_get_RSA);
DEFINE_AS(unreachable, ENGINE_init);
DEFINE_AS(unreachable, EVP_MD_CTX_set_flags);
DEFINE_AS(unreachable, EVP_MD_get0_name);
DEFINE_AS(unreachable, EVP_MD_get_type);
DEFINE_AS(unreachable, EVP_MD_is_a);
DEFINE_AS(unreachable, EVP_PKEY_CTX_ctrl);
DEFINE_AS(unreachable, EVP_PKEY_CTX_get_params);
DEFINE_AS(unreachable, EVP_PKEY_CTX_is_a);
DEFINE_AS(unreachable, EVP_Q_mac);
DEFINE_AS(unreachable, EVP_get_digestbyname);
DEFINE_AS(unreachable, EVP_sha1);
DEFINE_AS(unreachable, X509_NAME_free);
DEFINE_AS(unreachable, X509_NAME_print_ex);
DEFINE_AS(unreachable, X509at_add1_attr);
DEFINE_AS(unreachable, X509at_add1_attr_by_NID);
DEFINE_AS(unreachable, X509at_add1_attr_by_OBJ);
DEFINE_AS(unreachable, d2i_X509_NAME);
DEFINE_AS(unreachable, evp_pkey_ctx_get_params_strict);
DEFINE_AS(unreachable, evp_pkey_ctx_set_params_strict);
DEFINE_AS(unreachable, evp_pkey_type2name);
DEFINE_AS(unreachable, ossl_bio_print_hex);
DEFINE_AS(unreachable, ossl_ec_dhkem_derive_private);
DEFINE_AS(unreachable, ossl_gen_deterministic_nonce_rfc6979);
DEFINE_AS(unreachable, ossl_init_thread_start);
DEFINE_AS(unreachable, ossl_lib_ctx_get_concrete);
DEFINE_AS(unreachable, ossl_lib_ctx_get_rcukey);

/* AVX-IFMA is not on the allowlist. */
DEFINE_AS(nothing, ossl_rsaz_avxifma_eligible);
DEFINE_AS(unreachable, ossl_extract_multiplier_2x20_win5_avx);
DEFINE_AS(unreachable, ossl_extract_multiplier_2x30_win5_avx);
DEFINE_AS(unreachable, ossl_extract_multiplier_2x40_win5_avx);
DEFINE_AS(unreachable, ossl_rsaz_amm52x20_x1_avxifma256);
DEFINE_AS(unreachable, ossl_rsaz_amm52x20_x2_avxifma256);
DEFINE_AS(unreachable, ossl_rsaz_amm52x30_x1_avxifma256);
DEFINE_AS(unreachable, ossl_rsaz_amm52x30_x2_avxifma256);
DEFINE_AS(unreachable, ossl_rsaz_amm52x40_x1_avxifma256);
DEFINE_AS(unreachable, ossl_rsaz_amm52x40_x2_avxifma256);

/* Straight from the kernel, so that forked workers share no state that could repeat a nonce. */
int RAND_bytes_ex(void* library, unsigned char* out, size_t size, unsigned strength) {
  while (size > 0) {
    const ssize_t count = getrandom(out, size, 0);
    if (count <= 0) return 0;
    out += count;
    size -= (size_t)count;
  }
  return 1;
}

int RAND_priv_bytes_ex(void* library, unsigned char* out, size_t size, unsigned strength)
    __attribute__((alias("RAND_bytes_ex")));
