/* Finds where whole samples go in packed batches. `Grid.fit_whole`, in `samplers/placing.py`, says how. */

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
