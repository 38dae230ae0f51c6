/* Decodes the levels and dictionary indices of a Parquet page.
 *
 * Both are a series of runs. A run starts with a varint, whose lowest bit tells its kind. If it is 0, the other bits
 * count the repeats of the one number that follows. If it is 1, they count groups of eight bit-packed numbers.
 */

#include "kernels.h"

typedef struct {
    size_t count;
    const uint8_t *packed; /* NULL where the run repeats `value`. */
    uint32_t value;
} Run;

/* Reads the next run, cut to at most `most` numbers, and moves `data` past it. */
static inline bool next_run(Bytes *data, unsigned bits, size_t most, Run *run) {
    uint64_t header = 0;
    for (unsigned shift = 0, more = 1; more; shift += 7, data->data++, data->size--) {
        if (!data->size || shift > 28) return false;
        header |= (uint64_t)(*data->data & 0x7F) << shift;
        more = *data->data >> 7;
    }
    uint64_t count = header & 1 ? 8 * (header >> 1) : header >> 1;
    run->count = count < most ? count : most;
    /* Some writers leave out the padding of the last group, so only the numbers that count must be there. */
    uint64_t size = header & 1 ? ((uint64_t)run->count * bits + 7) / 8 : (bits + 7) / 8;
    if (!count || size > data->size) return false;
    run->packed = header & 1 ? data->data : NULL;
    run->value = 0;
    for (size_t i = 0; !run->packed && i < size; i++) run->value |= (uint32_t)data->data[i] << 8 * i;
    data->data += size;
    data->size -= size;
    return true;
}

/* The eight bytes from `at` as a little-endian number. Compilers make one load of this. */
static inline uint64_t whole_word(const uint8_t *at) {
    return (uint64_t)at[0] | (uint64_t)at[1] << 8 | (uint64_t)at[2] << 16 | (uint64_t)at[3] << 24 |
           (uint64_t)at[4] << 32 | (uint64_t)at[5] << 40 | (uint64_t)at[6] << 48 | (uint64_t)at[7] << 56;
}

/* The same, with zeros for the bytes from `end` on. */
static inline uint64_t word_before(const uint8_t *at, const uint8_t *end) {
    if (end - at >= 8) return whole_word(at);
    uint64_t word = 0;
    for (unsigned i = 0; at + i < end; i++) word |= (uint64_t)at[i] << 8 * i;
    return word;
}

int64_t find_levels(Bytes data, unsigned bits, size_t count, unsigned below, uint8_t *places, uint8_t *levels,
                    size_t room) {
    if (!bits || bits > 7) return -1;
    const uint8_t *end = data.data + data.size;
    unsigned mask = (1u << bits) - 1;
    size_t found = 0;
    Run run;
    for (size_t done = 0; done < count; done += run.count) {
        if (!next_run(&data, bits, count - done, &run) || run.value > mask) return -1;
        if (!run.packed && run.value >= below) continue;
        uint64_t group = 0;
        for (size_t i = 0; i < run.count; i++, group >>= bits) {
            if (run.packed && i % 8 == 0) group = word_before(run.packed + i / 8 * bits, end);
            unsigned level = run.packed ? (unsigned)group & mask : run.value;
            if (level >= below) continue;
            if (found < room) {
                store_int64(places, found, (int64_t)(done + i));
                levels[found] = (uint8_t)level;
            }
            found++;
        }
    }
    return (int64_t)found;
}

/* Writes the entries for the numbers `first` to `run.count` of a run. It is a macro so that each entry is moved by one
 * instruction, whichever size it has. */
#define LOOK_UP(name, entry_size)                                                                                \
    static bool name(Run run, size_t first, unsigned bits, const uint8_t *end, Bytes dictionary, uint8_t *out) { \
        uint64_t mask = ((uint64_t)1 << bits) - 1, entries = dictionary.size / entry_size;                       \
        if (!run.packed) {                                                                                       \
            if (run.value >= entries) return false;                                                              \
            uint8_t entry[entry_size];                                                                           \
            memcpy(entry, dictionary.data + (size_t)run.value * entry_size, entry_size);                         \
            for (size_t i = first; i < run.count; i++, out += entry_size) memcpy(out, entry, entry_size);        \
            return true;                                                                                         \
        }                                                                                                        \
        bool far_from_end = (uint64_t)run.count * bits / 8 + 8 <= (uint64_t)(end - run.packed);                  \
        for (uint64_t i = first, bit = i * bits; i < run.count; i++, bit += bits, out += entry_size) {           \
            const uint8_t *at = run.packed + bit / 8;                                                            \
            uint64_t index = (far_from_end ? whole_word(at) : word_before(at, end)) >> bit % 8 & mask;           \
            if (index >= entries) return false;                                                                  \
            memcpy(out, dictionary.data + index * entry_size, entry_size);                                       \
        }                                                                                                        \
        return true;                                                                                             \
    }

LOOK_UP(look_up_1, 1)
LOOK_UP(look_up_2, 2)
LOOK_UP(look_up_4, 4)
LOOK_UP(look_up_8, 8)

bool look_up_indices(Bytes data, unsigned bits, Bytes dictionary, size_t entry_size, Bytes target, RunCursor *cursor) {
    bool (*look_up)(Run, size_t, unsigned, const uint8_t *, Bytes, uint8_t *) =
        entry_size == 1 ? look_up_1 : entry_size == 2 ? look_up_2 : entry_size == 4 ? look_up_4 : look_up_8;
    if (bits > 32 || (look_up == look_up_8 && entry_size != 8) || cursor->offset > data.size) return false;
    Bytes rest = {data.data + cursor->offset, data.size - cursor->offset};
    size_t first = cursor->used;
    Run run;
    for (size_t left = target.size / entry_size; left; first = 0) {
        cursor->offset = data.size - rest.size;
        if (first > SIZE_MAX - left || !next_run(&rest, bits, first + left, &run) || run.count < first) return false;
        if (!look_up(run, first, bits, data.data + data.size, dictionary, target.data)) return false;
        cursor->used = run.count;
        left -= run.count - first;
        target.data += (run.count - first) * entry_size;
    }
    return true;
}
