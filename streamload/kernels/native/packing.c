/* Finds where whole samples go in packed batches, and tells a model where their segments lie. */

#include "borrow.h"

/* The samples that are not placed yet, as a queue for each size. Samples are numbered from 1 here, and 0 is none. */
typedef struct {
    uint32_t *first, *next;
    uint64_t *has_size; /* A bit for each size. */
} Queues;

/* The largest size up to `most` of which a sample is left, or 0. */
static size_t largest_up_to(const Queues *queues, size_t most) {
    size_t word = most / 64;
    uint64_t bits = queues->has_size[word] & (UINT64_MAX >> (63 - most % 64));
    while (!bits && word) bits = queues->has_size[--word];
    size_t bit = 0;
    for (size_t shift = 32; shift; shift /= 2)
        if (bits >> (bit + shift)) bit += shift;
    return 64 * word + bit;
}

static const uint32_t PLACED = UINT32_MAX;

static void fit_whole(Queues *queues, const int64_t *sizes, size_t count, size_t largest, size_t length, size_t lines,
                      size_t spare, uint8_t *order, uint8_t *slots) {
    for (size_t sample = count; sample; sample--) {
        size_t size = (size_t)sizes[sample - 1];
        queues->next[sample] = queues->first[size];
        queues->first[size] = (uint32_t)sample;
        queues->has_size[size / 64] |= (uint64_t)1 << size % 64;
    }
    size_t placed = 0, front = 1, left = 0;
    for (size_t line = 0; placed < count; line++) {
        if (line % lines == 0) left = spare;
        for (size_t room = length; room && placed < count;) {
            while (queues->next[front] == PLACED) front++;
            size_t size = (size_t)sizes[front - 1];
            if (size > room && !(size = largest_up_to(queues, room < largest ? room : largest))) break;
            if (size < room && !left--) {
                line += lines - 1 - line % lines;
                break;
            }
            uint32_t sample = queues->first[size];
            if (!(queues->first[size] = queues->next[sample])) queues->has_size[size / 64] ^= (uint64_t)1 << size % 64;
            queues->next[sample] = PLACED;
            store_int64(order, placed, sample - 1);
            store_int64(slots, placed++, (int64_t)((line + 1) * length - room));
            room -= size;
        }
    }
}

PyObject *py_fit_whole(PyObject *module, PyObject *args) {
    PyObject *sizes_in, *order_out, *slots_out;
    Py_ssize_t length, lines, spare;
    if (!PyArg_ParseTuple(args, "OnnnOO", &sizes_in, &length, &lines, &spare, &order_out, &slots_out)) return NULL;
    Borrowed borrowed = room_for(3);
    Bytes given = borrow(&borrowed, sizes_in, PyBUF_SIMPLE), order = borrow(&borrowed, order_out, PyBUF_WRITABLE);
    Bytes slots = borrow(&borrowed, slots_out, PyBUF_WRITABLE);
    size_t count = given.size / 8, largest = 0;
    require(&borrowed, order.size == given.size && slots.size == given.size, "the arrays differ in size");
    require(&borrowed, count < PLACED && length > 0 && lines > 0 && spare > 0, "a size is out of range");
    /* A copy, since the sizes index memory, and another thread could change them. */
    int64_t *sizes = allocate(&borrowed, count + 1, sizeof(int64_t));
    for (size_t i = 0; i < count && !borrowed.failed; i++) {
        sizes[i] = load_int64(given.data, i);
        require(&borrowed, sizes[i] > 0 && sizes[i] <= length, "a sample does not fit a line");
        if ((size_t)sizes[i] > largest) largest = (size_t)sizes[i];
    }
    Queues queues = {allocate(&borrowed, largest + 1, 4), allocate(&borrowed, count + 1, 4),
                     allocate(&borrowed, largest / 64 + 1, 8)};
    if (!borrowed.failed)
        WITHOUT_THE_GIL(16 * given.size, fit_whole(&queues, sizes, count, largest, (size_t)length, (size_t)lines,
                                                   (size_t)spare, order.data, slots.data));
    PyMem_Free(sizes);
    PyMem_Free(queues.first);
    PyMem_Free(queues.next);
    PyMem_Free(queues.has_size);
    return give_back(&borrowed) ? Py_NewRef(Py_None) : NULL;
}

/* What `describe_segments` fills, and where it is. `ids` may be NULL. */
typedef struct {
    uint8_t *positions, *ids, *totals;
    size_t at, entries, longest;
} Description;

static void add_total(Description *out, size_t total) {
    int32_t value = (int32_t)total;
    memcpy(out->totals + 4 * out->entries++, &value, 4);
}

/* Describes the next `size` elements, of which `real` are no padding, as a segment of the batch from `first` on. */
static void add_segment(Description *out, size_t size, size_t real, int64_t id, size_t first) {
    if (!size) return;
    uint8_t *positions = out->positions + 8 * out->at, *ids = out->ids ? out->ids + 8 * out->at : NULL;
    for (size_t i = 0; i < size; i++) store_int64(positions, i, (int64_t)i);
    for (size_t i = 0; ids && i < size; i++) store_int64(ids, i, i < real ? id : 0);
    out->at += size;
    if (size > out->longest) out->longest = size;
    add_total(out, out->at - first);
}

/* `counts` has each batch's segments, and gets the number of its totals. It returns false if a segment is misplaced. */
static bool describe_segments(Bytes slots, Bytes lengths, Bytes counts, size_t lines, size_t length, size_t align,
                              Description *out, uint8_t *longest) {
    size_t next = 0;
    for (size_t batch = 0; batch < counts.size / 8; batch++) {
        size_t first = out->at, before = out->entries, left = (size_t)load_int64(counts.data, batch);
        if (left > slots.size / 8 - next) return false;
        add_total(out, out->longest = 0);
        for (size_t end = length; end <= lines * length; end += length) {
            for (int64_t id = 1; left; id++, left--, next++) {
                size_t slot = (size_t)load_int64(slots.data, next), real = (size_t)load_int64(lengths.data, next);
                if (slot >= end) break;
                size_t size = real + (align - real % align) % align;
                if (first + slot < out->at || real > end - slot || size > end - slot) return false;
                add_segment(out, first + slot - out->at, 0, 0, first);
                add_segment(out, size, real, id, first);
            }
            add_segment(out, first + end - out->at, 0, 0, first);
        }
        if (left) return false;
        store_int64(counts.data, batch, (int64_t)(out->entries - before));
        store_int64(longest, batch, (int64_t)out->longest);
    }
    return true;
}

PyObject *py_describe_segments(PyObject *module, PyObject *args) {
    PyObject *given[7];
    Py_ssize_t lines, length, align;
    if (!PyArg_ParseTuple(args, "OOO(nn)nOOOO", &given[0], &given[1], &given[2], &lines, &length, &align, &given[3],
                          &given[4], &given[5], &given[6]))
        return NULL;
    Borrowed borrowed = room_for(7);
    Bytes slots = borrow(&borrowed, given[0], PyBUF_SIMPLE), lengths = borrow(&borrowed, given[1], PyBUF_SIMPLE);
    Bytes counts = borrow(&borrowed, given[2], PyBUF_WRITABLE), positions = borrow(&borrowed, given[3], PyBUF_WRITABLE);
    Bytes ids = borrow(&borrowed, given[4], PyBUF_WRITABLE), totals = borrow(&borrowed, given[5], PyBUF_WRITABLE);
    Bytes longest = borrow(&borrowed, given[6], PyBUF_WRITABLE);
    size_t batches = counts.size / 8;
    require(&borrowed, lines > 0 && length > 0 && align > 0 && lines <= INT32_MAX / length, "a size is out of range");
    require(&borrowed, slots.size == lengths.size && longest.size == counts.size, "the arrays differ in size");
    if (!borrowed.failed) {
        bool fits = batches <= positions.size / 8 / (size_t)(lines * length) && (!ids.data || ids.size >= positions.size);
        require(&borrowed, fits && totals.size / 4 >= slots.size / 4 + batches * (size_t)(lines + 1), "a target is too small");
    }
    Description out = {positions.data, ids.data, totals.data, 0, 0, 0};
    bool placed = false;
    if (!borrowed.failed)
        WITHOUT_THE_GIL(positions.size, placed = describe_segments(slots, lengths, counts, (size_t)lines, (size_t)length,
                                                                   (size_t)align, &out, longest.data));
    require(&borrowed, placed, "a segment lies outside its row, or overlaps the one before it");
    return give_back(&borrowed) ? PyLong_FromSize_t(out.entries) : NULL;
}
