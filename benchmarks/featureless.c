/* The featureless loader's inner loops. Each casts rows into one buffer, and pads them with zeros.
 * Row r has sizes[r] values at rows[r], and takes padded[r] places. */
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

/* Returns whether a value was not finite as a half, since a real loader has to look for that too. */
int pad_halves(const float **rows, const int64_t *sizes, const int64_t *padded, int64_t count, _Float16 *out) {
    int overflow = 0;
    for (int64_t r = 0; r < count; out += padded[r++]) {
        const float *row = rows[r];
        int64_t size = sizes[r], at = 0;
#ifdef __AVX2__
        __m256i largest = _mm256_setzero_si256();
        for (; at + 16 <= size; at += 16) {
            __m128i low = _mm256_cvtps_ph(_mm256_loadu_ps(row + at), _MM_FROUND_TO_NEAREST_INT);
            __m128i high = _mm256_cvtps_ph(_mm256_loadu_ps(row + at + 8), _MM_FROUND_TO_NEAREST_INT);
            __m256i halves = _mm256_set_m128i(high, low);
            largest = _mm256_max_epi16(largest, _mm256_and_si256(halves, _mm256_set1_epi16(0x7fff)));
            _mm256_storeu_si256((__m256i *)(out + at), halves);
        }
        overflow |= _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(0x7bff)));
#endif
        for (; at < size; at++) overflow |= !__builtin_isfinite((float)(out[at] = row[at]));
        memset(out + size, 0, (padded[r] - size) * sizeof *out);
    }
    return overflow != 0;
}

int pad_integers(const int32_t **rows, const int64_t *sizes, const int64_t *padded, int64_t count, int64_t *out) {
    for (int64_t r = 0; r < count; out += padded[r++]) {
        const int32_t *row = rows[r];
        int64_t size = sizes[r];
        /* Rows of tokens are short and scattered, so each would begin with a cache miss. */
        if (r + 4 < count) __builtin_prefetch(rows[r + 4]);
        for (int64_t at = 0; at < size; at++) out[at] = row[at];
        memset(out + size, 0, (padded[r] - size) * sizeof *out);
    }
    return 0;
}
