/* Gathers, casts and pads rows in one pass over the batch's memory. */

#include "kernels.h"

/* Short rows lie all over a pool, and waiting for memory would take longer than copying them. */
enum { PREFETCH_AHEAD = 6, PREFETCH_BYTES = 1024, CACHE_LINE = 64 };

#ifdef __GNUC__
/* Unless it is inlined, GCC finds that it has no effect, and drops its calls. */
__attribute__((always_inline)) static inline void prefetch_span(const Spans *spans, size_t index, size_t step_bytes) {
    if (index >= spans->count) return;
    uint64_t chunk = (uint64_t)load_int64(spans->chunk, index), start = (uint64_t)load_int64(spans->starts, index);
    if (chunk >= spans->chunk_count) return;
    /* The span is not checked yet, but a prefetch cannot fault. */
    uintptr_t address = (uintptr_t)spans->chunks[chunk].data + (uintptr_t)start * step_bytes;
    uint64_t size = (uint64_t)load_int64(spans->lengths, index) * step_bytes + CACHE_LINE - 1;
    for (size_t offset = 0; offset < size && offset < PREFETCH_BYTES; offset += CACHE_LINE)
        __builtin_prefetch((const void *)(address + offset));
}
#else
static void prefetch_span(const Spans *spans, size_t index, size_t step_bytes) {}
#endif

static void fill_gap(const Target *target, size_t start, size_t stop, size_t value_size, size_t step_bytes, bool zero) {
    if (start == stop) return;
    if (target->mask) memset(target->mask + start, 0, stop - start);
    if (!target->fill || !step_bytes) return;
    uint8_t *gap = target->values + start * step_bytes;
    size_t size = (stop - start) * step_bytes;
    if (zero) {
        memset(gap, 0, size);
        return;
    }
    memcpy(gap, target->fill, value_size);
    for (size_t done = value_size; done < size; done *= 2) memcpy(gap + done, gap, done < size - done ? done : size - done);
}

static bool is_zero(const uint8_t *value, size_t size) {
    for (size_t i = 0; value && i < size; i++)
        if (value[i]) return false;
    return true;
}

int64_t copy_spans(const Spans *spans, const Cast *cast, const Target *target) {
    size_t source_step = spans->width * cast->source_size, target_step = spans->width * cast->target_size, end = 0;
    bool zero = is_zero(target->fill, cast->target_size);
    for (size_t i = 0; i < spans->count; i++) {
        /* As unsigned numbers, negative ones fail the same checks as those that are too large. */
        uint64_t chunk = (uint64_t)load_int64(spans->chunk, i), start = (uint64_t)load_int64(spans->starts, i);
        uint64_t length = (uint64_t)load_int64(spans->lengths, i), slot = (uint64_t)load_int64(spans->slots, i);
        if (chunk >= spans->chunk_count || slot < end || slot > target->steps || length > target->steps - slot)
            return OUT_OF_BOUNDS;
        prefetch_span(spans, i + PREFETCH_AHEAD, source_step);
        fill_gap(target, end, slot, cast->target_size, target_step, zero);
        end = slot + length;
        if (length && target->mask) memset(target->mask + slot, 1, length);
        if (!length || !spans->width) continue;

        uint64_t available = spans->chunks[chunk].size / source_step;
        if (start >= available || length - 1 > (available - 1 - start) / spans->stride) return OUT_OF_BOUNDS;
        const uint8_t *from = spans->chunks[chunk].data + start * source_step;
        uint8_t *to = target->values + slot * target_step;
        size_t runs = spans->stride == 1 ? 1 : length, run_values = spans->width * (spans->stride == 1 ? length : 1);
        for (size_t run = 0; run < runs; run++)
            if (!run_cast(cast, from + run * spans->stride * source_step, to + run * target_step, run_values))
                return (int64_t)i;
    }
    fill_gap(target, end, target->steps, cast->target_size, target_step, zero);
    return COPIED;
}
