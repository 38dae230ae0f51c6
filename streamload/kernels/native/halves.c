/* Conversions between float32 and float16 or bfloat16. They round to the nearest even value, as torch does, and every
 * instruction set gives the same bits. */

#include "kernels.h"

#define MAGNITUDE 0x7FFFFFFFu
#define INFINITE 0x7F800000u
/* The least float32 magnitudes that round to infinity. */
#define FLOAT16_OVERFLOW 0x477FF000u
#define BFLOAT16_OVERFLOW 0x7F7F8000u

static inline uint32_t shift_to_nearest_even(uint32_t bits, unsigned shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline uint16_t float16_bits(uint32_t bits) {
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & MAGNITUDE, exponent = magnitude >> 23;
    if (magnitude > INFINITE) return (uint16_t)(sign | 0x7E00 | (magnitude >> 13 & 0x3FF));
    if (magnitude >= FLOAT16_OVERFLOW) return (uint16_t)(sign | 0x7C00);
    /* The two types' exponents are biased by 127 and 15. Below 113, the result is subnormal or zero. */
    if (exponent >= 113) return (uint16_t)(sign | shift_to_nearest_even(magnitude - (112u << 23), 13));
    if (exponent < 102) return (uint16_t)sign;
    return (uint16_t)(sign | shift_to_nearest_even((magnitude & 0x7FFFFF) | 0x800000, 126 - exponent));
}

/* Every NaN becomes the one with all bits set, as it does in torch on x86-64. */
static inline uint16_t bfloat16_bits(uint32_t bits) {
    return (uint16_t)((bits & MAGNITUDE) > INFINITE ? 0xFFFF : shift_to_nearest_even(bits, 16));
}

static inline uint32_t bits_of_float16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude >= 0x7C00) return sign | INFINITE | magnitude << 13 | (magnitude > 0x7C00 ? 0x400000 : 0);
    if (magnitude >= 0x400) return sign | ((magnitude << 13) + (112u << 23));
    float subnormal = (float)magnitude / 16777216.0f;
    memcpy(&magnitude, &subnormal, 4);
    return sign | magnitude;
}

static inline uint32_t bits_of_bfloat16(uint32_t half) { return half << 16; }

#define NARROWING(name, narrow, overflow)                                     \
    static bool name(const uint8_t *source, uint8_t *target, size_t count) {  \
        uint32_t overflowed = 0;                                              \
        for (size_t i = 0; i < count; i++) {                                  \
            uint32_t bits;                                                    \
            memcpy(&bits, source + 4 * i, 4);                                 \
            uint16_t half = narrow(bits);                                     \
            memcpy(target + 2 * i, &half, 2);                                 \
            overflowed |= (bits & MAGNITUDE) - overflow < INFINITE - overflow; \
        }                                                                     \
        return !overflowed;                                                   \
    }

#define WIDENING(name, widen)                                                \
    static bool name(const uint8_t *source, uint8_t *target, size_t count) { \
        for (size_t i = 0; i < count; i++) {                                 \
            uint16_t half;                                                   \
            memcpy(&half, source + 2 * i, 2);                                \
            uint32_t bits = widen(half);                                     \
            memcpy(target + 4 * i, &bits, 4);                                \
        }                                                                    \
        return true;                                                         \
    }

NARROWING(to_float16, float16_bits, FLOAT16_OVERFLOW)
NARROWING(to_bfloat16, bfloat16_bits, BFLOAT16_OVERFLOW)
WIDENING(from_float16, bits_of_float16)
WIDENING(from_bfloat16, bits_of_bfloat16)

const Halves PLAIN_HALVES = {"plain C", to_float16, to_bfloat16, from_float16, from_bfloat16};

/* The vector loops leave their last few values to the plain ones. They check for overflow by keeping the least
 * unsigned distance of a magnitude above the overflow threshold, which wraps around for those below it. */

#if defined(__x86_64__) && defined(__GNUC__)

#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))
#define EACH(value) _mm256_set1_epi32((int)(value))

AVX2 static inline __m256i least_distance(__m256i least, __m256i bits, uint32_t overflow) {
    return _mm256_min_epu32(least, _mm256_sub_epi32(_mm256_and_si256(bits, EACH(MAGNITUDE)), EACH(overflow)));
}

AVX2 static inline bool all_fit(__m256i least, uint32_t overflow) {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi32(_mm256_max_epu32(least, EACH(INFINITE - overflow)), least)) == -1;
}

AVX2 static bool to_float16_avx2(const uint8_t *source, uint8_t *target, size_t count) {
    __m256i least = EACH(-1);
    for (; count >= 8; count -= 8, source += 32, target += 16) {
        __m256i bits = _mm256_loadu_si256((const void *)source);
        _mm_storeu_si128((void *)target, _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
        least = least_distance(least, bits, FLOAT16_OVERFLOW);
    }
    return all_fit(least, FLOAT16_OVERFLOW) && to_float16(source, target, count);
}

AVX2 static bool to_bfloat16_avx2(const uint8_t *source, uint8_t *target, size_t count) {
    __m256i least = EACH(-1);
    for (; count >= 8; count -= 8, source += 32, target += 16) {
        __m256i bits = _mm256_loadu_si256((const void *)source);
        __m256i bias = _mm256_add_epi32(_mm256_and_si256(_mm256_srli_epi32(bits, 16), EACH(1)), EACH(0x7FFF));
        __m256i is_nan = _mm256_cmpgt_epi32(_mm256_and_si256(bits, EACH(MAGNITUDE)), EACH(INFINITE));
        __m256i halves = _mm256_srli_epi32(_mm256_or_si256(_mm256_add_epi32(bits, bias), is_nan), 16);
        _mm_storeu_si128((void *)target,
                         _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
        least = least_distance(least, bits, BFLOAT16_OVERFLOW);
    }
    return all_fit(least, BFLOAT16_OVERFLOW) && to_bfloat16(source, target, count);
}

AVX2 static bool from_float16_avx2(const uint8_t *source, uint8_t *target, size_t count) {
    for (; count >= 8; count -= 8, source += 16, target += 32)
        _mm256_storeu_si256((void *)target, _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128((const void *)source))));
    return from_float16(source, target, count);
}

const Halves *fastest_halves(void) {
    static const Halves avx2 = {"AVX2", to_float16_avx2, to_bfloat16_avx2, from_float16_avx2, from_bfloat16};
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") ? &avx2 : &PLAIN_HALVES;
}

#elif defined(__aarch64__) && defined(__AARCH64EL__)

#include <arm_neon.h>

#define EACH vdupq_n_u32

static inline uint32x4_t least_distance(uint32x4_t least, uint32x4_t bits, uint32_t overflow) {
    return vminq_u32(least, vsubq_u32(vandq_u32(bits, EACH(MAGNITUDE)), EACH(overflow)));
}

static bool to_float16_neon(const uint8_t *source, uint8_t *target, size_t count) {
    uint32x4_t least = EACH(UINT32_MAX);
    for (; count >= 4; count -= 4, source += 16, target += 8) {
        uint32x4_t bits = vreinterpretq_u32_u8(vld1q_u8(source));
        vst1_u8(target, vreinterpret_u8_f16(vcvt_f16_f32(vreinterpretq_f32_u32(bits))));
        least = least_distance(least, bits, FLOAT16_OVERFLOW);
    }
    return vminvq_u32(least) >= INFINITE - FLOAT16_OVERFLOW && to_float16(source, target, count);
}

static bool to_bfloat16_neon(const uint8_t *source, uint8_t *target, size_t count) {
    uint32x4_t least = EACH(UINT32_MAX);
    for (; count >= 4; count -= 4, source += 16, target += 8) {
        uint32x4_t bits = vreinterpretq_u32_u8(vld1q_u8(source));
        uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), EACH(1)), EACH(0x7FFF)));
        uint32x4_t is_nan = vcgtq_u32(vandq_u32(bits, EACH(MAGNITUDE)), EACH(INFINITE));
        vst1_u8(target, vreinterpret_u8_u16(vshrn_n_u32(vorrq_u32(rounded, is_nan), 16)));
        least = least_distance(least, bits, BFLOAT16_OVERFLOW);
    }
    return vminvq_u32(least) >= INFINITE - BFLOAT16_OVERFLOW && to_bfloat16(source, target, count);
}

static bool from_float16_neon(const uint8_t *source, uint8_t *target, size_t count) {
    for (; count >= 4; count -= 4, source += 8, target += 16)
        vst1q_u8(target, vreinterpretq_u8_f32(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(source)))));
    return from_float16(source, target, count);
}

/* Every 64-bit Arm processor has NEON. */
const Halves *fastest_halves(void) {
    static const Halves neon = {"NEON", to_float16_neon, to_bfloat16_neon, from_float16_neon, from_bfloat16};
    return &neon;
}

#else

const Halves *fastest_halves(void) { return &PLAIN_HALVES; }

#endif
