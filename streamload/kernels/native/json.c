/* Parses JSON lines that differ only in their integers, as lines of tokenised text do. */

#include "kernels.h"

enum { MOST_DIGITS = 18 }; /* Any integer of so many digits fits int64. */

static inline bool is_digit(const uint8_t *at, const uint8_t *end) { return at < end && *at >= '0' && *at <= '9'; }

/* Moves `at` past the literal, if that comes next. */
static inline bool skip(const uint8_t **at, const uint8_t *end, Bytes literal) {
    if ((size_t)(end - *at) < literal.size) return false;
    for (size_t i = 0; i < literal.size; i++)
        if ((*at)[i] != literal.data[i]) return false;
    *at += literal.size;
    return true;
}

static inline bool parse_integer(const uint8_t **at, const uint8_t *end, int64_t *value) {
    bool negative = *at < end && **at == '-';
    const uint8_t *first = *at + negative, *next = first;
    uint64_t magnitude = 0;
    for (; is_digit(next, end); next++) magnitude = 10 * magnitude + (uint64_t)(*next - '0');
    if (next == first || next - first > MOST_DIGITS || (*first == '0' && next - first > 1)) return false;
    *value = negative ? -(int64_t)magnitude : (int64_t)magnitude;
    *at = next;
    return true;
}

/* Parses integers with commas between them, and returns how many there were, or 0 if that fails. */
static size_t parse_field(const uint8_t **position, const uint8_t *end, Bytes comma, Bytes values, size_t first) {
    const uint8_t *at = *position;
    size_t next = first;
    do {
        int64_t value;
        if (next >= values.size / 8 || !parse_integer(&at, end, &value)) return 0;
        store_int64(values.data, next++, value);
        *position = at;
    } while (skip(&at, end, comma) && (is_digit(at, end) || (at < end && *at == '-')));
    return next - first;
}

bool parse_integer_lines(Bytes text, const Template *template, Bytes values, Bytes counts) {
    const uint8_t *at = text.data, *end = at + text.size;
    size_t lines = counts.size / 8 / template->fields, filled = 0;
    for (size_t line = 0; line < lines; line++) {
        if (line && (at == end || *at++ != '\n')) return false;
        for (size_t field = 0; field < template->fields; field++) {
            if (!skip(&at, end, template->literals[field])) return false;
            size_t count = parse_field(&at, end, template->comma, values, filled);
            if (!count) return false;
            filled += count;
            store_int64(counts.data, line * template->fields + field, (int64_t)count);
        }
        if (!skip(&at, end, template->literals[template->fields])) return false;
    }
    return at == end;
}
