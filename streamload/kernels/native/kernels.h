/* The inner loops, in plain C. The files that this declares know nothing of Python, so they also build alone.
 *
 * No pointer need be aligned, and no loop trusts its input: each checks what it reads and writes against the sizes
 * that it is given.
 */
#ifndef STREAMLOAD_KERNELS_H
#define STREAMLOAD_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    uint8_t *data;
    size_t size;
} Bytes;

static inline int64_t load_int64(const uint8_t *array, size_t index) {
    int64_t value;
    memcpy(&value, array + 8 * index, 8);
    return value;
}

static inline void store_int64(uint8_t *array, size_t index, int64_t value) { memcpy(array + 8 * index, &value, 8); }

/* halves.c */

/* Converts `count` values. It returns false if a finite one does not fit the target's type. */
typedef bool (*Loop)(const uint8_t *source, uint8_t *target, size_t count);

/* The conversions between float32 and the two half-precision types, in one instruction set. */
typedef struct {
    const char *name;
    Loop to_float16, to_bfloat16, from_float16, from_bfloat16;
} Halves;

extern const Halves PLAIN_HALVES;
const Halves *fastest_halves(void);

/* casts.c */

/* A cast is up to two loops, which meet in int64 or float32. With neither, the bytes are copied. */
typedef struct {
    Loop first, second;
    size_t source_size, target_size;
} Cast;

/* Finds the cast between two numeric types, by numpy's names for them. It returns false if there is none. */
bool find_cast(const Halves *halves, const char *source, const char *target, Cast *cast);
bool run_cast(const Cast *cast, const uint8_t *source, uint8_t *target, size_t count);

/* spans.c */

/* Span i is `lengths[i]` steps of `chunks[chunk[i]]`, `stride` steps apart, from step `starts[i]`. It goes to the
 * target from step `slots[i]`. A step is `width` values, and the four arrays hold int64. */
typedef struct {
    const Bytes *chunks;
    size_t chunk_count;
    const uint8_t *chunk, *starts, *lengths, *slots;
    size_t count, stride, width;
} Spans;

/* `values` has room for `steps` steps. `fill` is one value for the gaps and `mask` a byte a step; both may be NULL. */
typedef struct {
    uint8_t *values;
    size_t steps;
    const uint8_t *fill;
    uint8_t *mask;
} Target;

enum { COPIED = -1, OUT_OF_BOUNDS = -2 };

/* Returns COPIED, OUT_OF_BOUNDS, or the number of the first span with a value that overflows. */
int64_t copy_spans(const Spans *spans, const Cast *cast, const Target *target);

/* parquet.c: both read Parquet's hybrid of run-length and bit-packed numbers of `bits` bits. */

/* Finds those of `count` levels that are less than `below`, and notes the place (int64) and level (a byte) of the first
 * `room`. It returns how many there are in all, or -1 if the data is damaged. */
int64_t find_levels(Bytes data, unsigned bits, size_t count, unsigned below, uint8_t *places, uint8_t *levels,
                    size_t room);

/* Where decoding goes on: the byte at which a run starts, and how many of its numbers are used. */
typedef struct {
    size_t offset, used;
} RunCursor;

/* Fills the target with the dictionary's entries, of 1, 2, 4 or 8 bytes, and moves the cursor past their indices. It
 * returns false if the data is damaged. */
bool look_up_indices(Bytes data, unsigned bits, Bytes dictionary, size_t entry_size, Bytes target, RunCursor *cursor);

/* files.c, which needs POSIX */

typedef struct {
    size_t count;
    long long file_size, modified_seconds, modified_nanoseconds;
} FileRead;

/* A part of a file, and where it goes. */
typedef struct {
    int64_t offset;
    Bytes target;
} FileRange;

/* Fills each target from its offset, as far as the file goes. It returns 0, or the system's error number. */
int read_file(const char *path, const FileRange *ranges, size_t count, FileRead *result);

/* All of a file, if it is wanted by its first bytes and its size. Else, or after an error, none. The caller frees them. */
typedef bool (*Wanted)(Bytes start, size_t size);
Bytes read_if(const char *path, Wanted is_wanted);
/* The same for the first `size` bytes of any file, or fewer. */
Bytes read_start(const char *path, size_t size);

/* json.c */

/* The text around the integers of a line: `fields + 1` literals, with `comma` between the members of a list. */
typedef struct {
    const Bytes *literals;
    size_t fields;
    Bytes comma;
} Template;

/* Parses lines that follow the template, as many as `counts` has room for. Their integers go to `values` in order, and
 * the number in each field of each line to `counts`, both as int64. It returns false for any other text. */
bool parse_integer_lines(Bytes text, const Template *template, Bytes values, Bytes counts);

#endif
