/* Casts between numeric types that refuse to overflow. The compiler turns these loops into vector code.
 *
 * Every type is widened to int64, float32 or float64, and narrowed from there if need be. Half precision is reached
 * through float32, as in torch, even from float64.
 */

#include <math.h>

#include "kernels.h"

/* `fits` is an expression of the source value `x` and the converted value `y`. */
#define LOOP(name, Source, Target, fits)                                     \
    static bool name(const uint8_t *source, uint8_t *target, size_t count) { \
        int overflowed = 0;                                                  \
        for (size_t i = 0; i < count; i++) {                                 \
            Source x;                                                        \
            memcpy(&x, source + i * sizeof x, sizeof x);                     \
            Target y = (Target)x;                                            \
            memcpy(target + i * sizeof y, &y, sizeof y);                     \
            overflowed |= !(fits);                                           \
        }                                                                    \
        return !overflowed;                                                  \
    }

#define INTEGER_LOOPS(name, fits_int64, fits_own)               \
    LOOP(name##_widen, name##_t, int64_t, fits_int64)           \
    LOOP(name##_narrow, int64_t, name##_t, fits_own)            \
    LOOP(name##_to_float32, name##_t, float, true)              \
    LOOP(name##_to_float64, name##_t, double, true)

INTEGER_LOOPS(int8, true, y == x)
INTEGER_LOOPS(int16, true, y == x)
INTEGER_LOOPS(int32, true, y == x)
INTEGER_LOOPS(uint8, true, y == x)
INTEGER_LOOPS(uint16, true, y == x)
INTEGER_LOOPS(uint32, true, y == x)
INTEGER_LOOPS(uint64, y >= 0, x >= 0)
LOOP(int64_to_float32, int64_t, float, true)
LOOP(int64_to_float64, int64_t, double, true)
LOOP(float32_to_float64, float, double, true)
LOOP(float64_to_float32, double, float, (fabsf(y) != INFINITY) | (fabs(x) == INFINITY))

/* A loop is NULL where its type is the other one already. */
typedef struct {
    const char *name;
    size_t size;
    bool is_integer;
    Loop to_int64, from_int64, to_float32, from_float32, to_float64;
} Type;

#define INTEGER(name) \
    {#name, sizeof(name##_t), true, name##_widen, name##_narrow, name##_to_float32, NULL, name##_to_float64}

static bool find_type(const Halves *halves, const char *name, Type *found) {
    const Type types[] = {
        INTEGER(int8),
        INTEGER(int16),
        INTEGER(int32),
        INTEGER(uint8),
        INTEGER(uint16),
        INTEGER(uint32),
        INTEGER(uint64),
        {"int64", 8, true, NULL, NULL, int64_to_float32, NULL, int64_to_float64},
        {"float16", 2, false, NULL, NULL, halves->from_float16, halves->to_float16, NULL},
        {"bfloat16", 2, false, NULL, NULL, halves->from_bfloat16, halves->to_bfloat16, NULL},
        {"float32", 4, false, NULL, NULL, NULL, NULL, float32_to_float64},
        {"float64", 8, false, NULL, NULL, float64_to_float32, float32_to_float64, NULL},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (!strcmp(types[i].name, name)) {
            *found = types[i];
            return true;
        }
    }
    return false;
}

bool find_cast(const Halves *halves, const char *source_name, const char *target_name, Cast *cast) {
    Type source, target;
    if (!find_type(halves, source_name, &source) || !find_type(halves, target_name, &target)) return false;
    *cast = (Cast){NULL, NULL, source.size, target.size};
    if (!strcmp(source.name, target.name)) return true;
    if (target.is_integer) {
        cast->first = source.to_int64;
        cast->second = target.from_int64;
        return source.is_integer;
    }
    if (target.size == 8 && source.to_float64) {
        cast->first = source.to_float64;
    } else {
        cast->first = source.to_float32;
        cast->second = target.from_float32;
    }
    return true;
}

bool run_cast(const Cast *cast, const uint8_t *source, uint8_t *target, size_t count) {
    if (!cast->first && !cast->second) {
        memcpy(target, source, count * cast->target_size);
        return true;
    }
    if (!cast->first || !cast->second) return (cast->first ? cast->first : cast->second)(source, target, count);
    enum { AT_ONCE = 512 }; /* So few values stay in the nearest cache between the two loops. */
    uint8_t between[8 * AT_ONCE];
    for (size_t done = 0; done < count; done += AT_ONCE) {
        size_t size = count - done < AT_ONCE ? count - done : AT_ONCE;
        if (!cast->first(source + done * cast->source_size, between, size)) return false;
        if (!cast->second(between, target + done * cast->target_size, size)) return false;
    }
    return true;
}
