/* The Python module around the inner loops. It uses the stable ABI and the buffer protocol alone, so one build serves
 * every Python from 3.11 on that has a GIL, and every version of numpy and torch. Without a GIL, no other thread may
 * change a list while a function has it. `../_native.pyi` documents the functions. */

#include "borrow.h"

#include <errno.h>

static const Halves *halves;

static PyObject *py_can_cast(PyObject *module, PyObject *args) {
    const char *source, *target;
    Cast cast;
    if (!PyArg_ParseTuple(args, "ss", &source, &target)) return NULL;
    return PyBool_FromLong(find_cast(halves, source, target, &cast));
}

static PyObject *py_cast(PyObject *module, PyObject *args) {
    PyObject *values, *out;
    const char *source_type, *target_type;
    if (!PyArg_ParseTuple(args, "ssOO", &source_type, &target_type, &values, &out)) return NULL;
    Borrowed borrowed = room_for(2);
    Bytes source = borrow(&borrowed, values, PyBUF_SIMPLE), target = borrow(&borrowed, out, PyBUF_WRITABLE);
    Cast cast = {NULL, NULL, 1, 1};
    require(&borrowed, find_cast(halves, source_type, target_type, &cast), "there is no such cast");
    size_t count = source.size / cast.source_size;
    require(&borrowed, count == target.size / cast.target_size, "the target has another size");
    bool fits = true;
    if (!borrowed.failed && count) WITHOUT_THE_GIL(target.size, fits = run_cast(&cast, source.data, target.data, count));
    return give_back(&borrowed) ? PyBool_FromLong(fits) : NULL;
}

static PyObject *py_copy_spans(PyObject *module, PyObject *args) {
    PyObject *chunk_list, *indices[4], *out, *fill_value, *mask_out;
    const char *source_type, *target_type;
    Py_ssize_t stride, width, steps;
    if (!PyArg_ParseTuple(args, "ssO!OOOOnnnOOO", &source_type, &target_type, &PyList_Type, &chunk_list, &indices[0],
                          &indices[1], &indices[2], &indices[3], &stride, &width, &steps, &out, &fill_value, &mask_out))
        return NULL;
    size_t chunk_count = (size_t)PyList_Size(chunk_list);
    Borrowed borrowed = room_for(7 + chunk_count);
    Bytes arrays[4];
    for (int i = 0; i < 4; i++) {
        arrays[i] = borrow(&borrowed, indices[i], PyBUF_SIMPLE);
        require(&borrowed, arrays[i].size == arrays[0].size && arrays[i].size % 8 == 0, "the spans' arrays differ in size");
    }
    Bytes values = borrow(&borrowed, out, PyBUF_WRITABLE), mask = borrow(&borrowed, mask_out, PyBUF_WRITABLE);
    Bytes fill = borrow(&borrowed, fill_value, PyBUF_SIMPLE);
    Cast cast;
    require(&borrowed, find_cast(halves, source_type, target_type, &cast), "there is no such cast");
    require(&borrowed, stride > 0 && steps >= 0 && width >= 0 && width <= PY_SSIZE_T_MAX / 8, "a size is out of range");
    if (!borrowed.failed) {
        bool fits = !width || (size_t)steps <= values.size / cast.target_size / (size_t)width;
        require(&borrowed, fits && (!mask.data || (size_t)steps <= mask.size), "the target is too small");
        require(&borrowed, !fill.data || fill.size == cast.target_size, "the fill is not one value");
    }

    /* A pool may have thousands of chunks, of which one job needs few. The others keep a size of 0. */
    size_t count = arrays[0].size / 8;
    Bytes *chunks = allocate(&borrowed, chunk_count + 1, sizeof(Bytes));
    bool *is_borrowed = allocate(&borrowed, chunk_count + 1, sizeof(bool));
    for (size_t i = 0; i < count && !borrowed.failed; i++) {
        uint64_t chunk = (uint64_t)load_int64(arrays[0].data, i);
        if (chunk >= chunk_count || is_borrowed[chunk]) continue;
        chunks[chunk] = borrow(&borrowed, PyList_GetItem(chunk_list, (Py_ssize_t)chunk), PyBUF_SIMPLE);
        is_borrowed[chunk] = true;
    }

    int64_t outcome = COPIED;
    if (!borrowed.failed) {
        Spans spans = {chunks,         chunk_count, arrays[0].data, arrays[1].data, arrays[2].data,
                       arrays[3].data, count,       (size_t)stride, (size_t)width};
        Target target = {values.data, (size_t)steps, fill.data, mask.data};
        WITHOUT_THE_GIL(values.size, outcome = copy_spans(&spans, &cast, &target));
        require(&borrowed, outcome != OUT_OF_BOUNDS, "a span lies outside its buffer, or overlaps the one before it");
    }
    PyMem_Free(chunks);
    PyMem_Free(is_borrowed);
    return give_back(&borrowed) ? PyLong_FromLongLong(outcome) : NULL;
}

static void copy_end_to_end(const Py_buffer *parts, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; out += parts[i++].len)
        if (parts[i].len) memcpy(out, parts[i].buf, (size_t)parts[i].len);
}

static PyObject *py_join(PyObject *module, PyObject *args) {
    PyObject *parts, *out;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &parts, &out)) return NULL;
    size_t count = (size_t)PyList_Size(parts), total = 0;
    Borrowed borrowed = room_for(1 + count);
    Bytes target = borrow(&borrowed, out, PyBUF_WRITABLE);
    require(&borrowed, target.data, "there is no target");
    for (size_t i = 0; i < count && !borrowed.failed; i++) {
        total += borrow(&borrowed, PyList_GetItem(parts, (Py_ssize_t)i), PyBUF_SIMPLE).size;
        require(&borrowed, total <= target.size, "the target is too small");
    }
    if (!borrowed.failed) WITHOUT_THE_GIL(total, copy_end_to_end(borrowed.views + 1, borrowed.count - 1, target.data));
    return give_back(&borrowed) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_find_levels(PyObject *module, PyObject *args) {
    PyObject *encoded, *places_out, *levels_out;
    unsigned char bits, below;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "ObnbOO", &encoded, &bits, &count, &below, &places_out, &levels_out)) return NULL;
    Borrowed borrowed = room_for(3);
    Bytes data = borrow(&borrowed, encoded, PyBUF_SIMPLE);
    Bytes places = borrow(&borrowed, places_out, PyBUF_WRITABLE), levels = borrow(&borrowed, levels_out, PyBUF_WRITABLE);
    require(&borrowed, data.data && count >= 0 && places.size / 8 == levels.size, "a size is out of range");
    int64_t found = 0;
    if (!borrowed.failed) /* A byte of runs takes far longer than copying one. */
        WITHOUT_THE_GIL(8 * data.size,
                        found = find_levels(data, bits, (size_t)count, below, places.data, levels.data, levels.size));
    require(&borrowed, found >= 0, "the levels of a page are damaged");
    return give_back(&borrowed) ? PyLong_FromLongLong(found) : NULL;
}

static PyObject *py_look_up_indices(PyObject *module, PyObject *args) {
    PyObject *encoded, *entries, *out;
    unsigned char bits, entry_size;
    Py_ssize_t offset, used;
    if (!PyArg_ParseTuple(args, "ObObO(nn)", &encoded, &bits, &entries, &entry_size, &out, &offset, &used)) return NULL;
    RunCursor cursor = {(size_t)offset, (size_t)used};
    Borrowed borrowed = room_for(3);
    Bytes data = borrow(&borrowed, encoded, PyBUF_SIMPLE), dictionary = borrow(&borrowed, entries, PyBUF_SIMPLE);
    Bytes target = borrow(&borrowed, out, PyBUF_WRITABLE);
    bool sound = false;
    if (!borrowed.failed && data.data)
        WITHOUT_THE_GIL(target.size, sound = look_up_indices(data, bits, dictionary, entry_size, target, &cursor));
    require(&borrowed, sound, "the dictionary indices of a page are damaged");
    return give_back(&borrowed) ? Py_BuildValue("nn", (Py_ssize_t)cursor.offset, (Py_ssize_t)cursor.used) : NULL;
}

static PyObject *py_parse_integer_lines(PyObject *module, PyObject *args) {
    PyObject *text_in, *literal_list, *comma, *values_out, *counts_out;
    if (!PyArg_ParseTuple(args, "OO!OOO", &text_in, &PyList_Type, &literal_list, &comma, &values_out, &counts_out))
        return NULL;
    size_t literal_count = (size_t)PyList_Size(literal_list);
    Borrowed borrowed = room_for(4 + literal_count);
    Bytes text = borrow(&borrowed, text_in, PyBUF_SIMPLE), values = borrow(&borrowed, values_out, PyBUF_WRITABLE);
    Bytes counts = borrow(&borrowed, counts_out, PyBUF_WRITABLE);
    require(&borrowed, text.data && literal_count > 1, "there is no text, or no field");
    Bytes *literals = allocate(&borrowed, literal_count, sizeof(Bytes));
    for (size_t i = 0; i < literal_count && !borrowed.failed; i++)
        literals[i] = borrow(&borrowed, PyList_GetItem(literal_list, (Py_ssize_t)i), PyBUF_SIMPLE);
    Template template = {literals, literal_count - 1, borrow(&borrowed, comma, PyBUF_SIMPLE)};
    bool parsed = false;
    if (!borrowed.failed) WITHOUT_THE_GIL(text.size, parsed = parse_integer_lines(text, &template, values, counts));
    PyMem_Free(literals);
    return give_back(&borrowed) ? PyBool_FromLong(parsed) : NULL;
}

/* It holds the GIL, and runs no Python code. */
static PyObject *py_copy_integer_lists(PyObject *module, PyObject *args) {
    PyObject *rows, *out;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &rows, &out)) return NULL;
    Borrowed borrowed = room_for(1);
    Bytes target = borrow(&borrowed, out, PyBUF_WRITABLE);
    size_t filled = 0;
    bool copied = !borrowed.failed;
    for (Py_ssize_t i = 0; copied && i < PyList_Size(rows); i++) {
        PyObject *row = PyList_GetItem(rows, i);
        Py_ssize_t length = PyList_CheckExact(row) ? PyList_Size(row) : -1;
        copied = length >= 0 && (size_t)length <= target.size / 8 - filled;
        for (Py_ssize_t j = 0; copied && j < length; j++) {
            PyObject *member = PyList_GetItem(row, j);
            int overflow = !PyLong_CheckExact(member);
            if (!overflow) store_int64(target.data, filled++, PyLong_AsLongLongAndOverflow(member, &overflow));
            copied = !overflow;
        }
    }
    return give_back(&borrowed) ? PyBool_FromLong(copied && filled == target.size / 8) : NULL;
}

/* It holds the GIL: numpy would let go of it ten times for this work, which costs more than the work does. */
static PyObject *py_find_hashes(PyObject *module, PyObject *args) {
    PyObject *numbers, *out;
    unsigned long long salt, limit;
    int below;
    if (!PyArg_ParseTuple(args, "OKKpO", &numbers, &salt, &limit, &below, &out)) return NULL;
    Borrowed borrowed = room_for(2);
    Bytes source = borrow(&borrowed, numbers, PyBUF_SIMPLE), target = borrow(&borrowed, out, PyBUF_WRITABLE);
    require(&borrowed, target.size >= source.size, "out has no room for every place");
    size_t found = 0;
    for (size_t i = 0; !borrowed.failed && i < source.size / 8; i++) {
        uint64_t hash = (uint64_t)load_int64(source.data, i) * 0x9E3779B97F4A7C15u + salt;
        hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9u;
        hash = (hash ^ hash >> 27) * 0x94D049BB133111EBu;
        if ((hash < limit) == below) store_int64(target.data, found++, (int64_t)i);
    }
    return give_back(&borrowed) ? PyLong_FromSize_t(found) : NULL;
}

/* It holds the GIL, for the same reason. */
static PyObject *py_find_spans(PyObject *module, PyObject *args) {
    PyObject *offsets_in, *starts_out, *lengths_out;
    long long most;
    if (!PyArg_ParseTuple(args, "OLOO", &offsets_in, &most, &starts_out, &lengths_out)) return NULL;
    Borrowed borrowed = room_for(3);
    Bytes offsets = borrow(&borrowed, offsets_in, PyBUF_SIMPLE), starts = borrow(&borrowed, starts_out, PyBUF_WRITABLE);
    Bytes lengths = borrow(&borrowed, lengths_out, PyBUF_WRITABLE);
    size_t count = starts.size / 8;
    bool wide = offsets.size == 8 * (count + 1), rising = true;
    require(&borrowed, lengths.size == starts.size && (wide || offsets.size == 4 * (count + 1)), "the arrays differ in size");
    int64_t first = 0, last = 0;
    for (size_t i = 0; !borrowed.failed && i <= count; i++) {
        int32_t narrow;
        memcpy(&narrow, offsets.data + 4 * i, 4);
        int64_t offset = wide ? load_int64(offsets.data, i) : narrow;
        if (!(rising = last <= offset && offset <= most)) break;
        if (i) store_int64(starts.data, i - 1, last - first), store_int64(lengths.data, i - 1, offset - last);
        else first = offset;
        last = offset;
    }
    return give_back(&borrowed) ? PyBool_FromLong(rising) : NULL;
}

#ifndef _WIN32
static PyObject *py_read_file(PyObject *module, PyObject *args) {
    const char *path;
    PyObject *range_list, *out;
    if (!PyArg_ParseTuple(args, "yO!O", &path, &PyList_Type, &range_list, &out)) return NULL;
    size_t count = (size_t)PyList_Size(range_list), used = 0;
    Borrowed borrowed = room_for(1);
    Bytes target = borrow(&borrowed, out, PyBUF_WRITABLE);
    FileRange *ranges = allocate(&borrowed, count + 1, sizeof(FileRange));
    for (size_t i = 0; i < count && !borrowed.failed; i++) {
        PyObject *range = PyList_GetItem(range_list, (Py_ssize_t)i);
        long long start = 0, stop = 0;
        borrowed.failed = !range || !PyArg_ParseTuple(range, "LL", &start, &stop);
        uint64_t size = (uint64_t)stop - (uint64_t)start;
        require(&borrowed, start <= stop && size <= target.size - used, "a range does not fit the target");
        ranges[i] = (FileRange){start, {target.data + used, (size_t)size}};
        used += (size_t)size;
    }
    FileRead result = {0};
    int error = 0;
    /* Even a small read may wait long for a disk or a network. */
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, error = read_file(path, ranges, count, &result));
    PyMem_Free(ranges);
    if (!give_back(&borrowed)) return NULL;
    if ((errno = error)) return PyErr_SetFromErrno(PyExc_OSError);
    return Py_BuildValue("nLLL", (Py_ssize_t)result.count, result.file_size, result.modified_seconds,
                         result.modified_nanoseconds);
}
#endif

/* tar.c */
PyObject *py_copy_members(PyObject *module, PyObject *args);
PyObject *py_tar_headers(PyObject *module, PyObject *args);
PyObject *py_group_tar_members(PyObject *module, PyObject *args);

/* media.c */
PyObject *py_scale(PyObject *module, PyObject *args);
PyObject *py_decode_jpegs(PyObject *module, PyObject *args);
PyObject *py_jpeg_shapes(PyObject *module, PyObject *args);
PyObject *py_decode_sounds(PyObject *module, PyObject *args);

/* packing.c */
PyObject *py_fit_whole(PyObject *module, PyObject *args);
PyObject *py_describe_segments(PyObject *module, PyObject *args);

/* arrow.c */
PyObject *py_arrow_batch(PyObject *module, PyObject *metadata);

/* recycler.c */
int add_lender(PyObject *module);

static PyMethodDef functions[] = {
    {"arrow_batch", py_arrow_batch, METH_O, NULL},
    {"can_cast", py_can_cast, METH_VARARGS, NULL},
    {"cast", py_cast, METH_VARARGS, NULL},
    {"copy_members", py_copy_members, METH_VARARGS, NULL},
    {"decode_jpegs", py_decode_jpegs, METH_VARARGS, NULL},
    {"decode_sounds", py_decode_sounds, METH_VARARGS, NULL},
    {"jpeg_shapes", py_jpeg_shapes, METH_VARARGS, NULL},
    {"scale", py_scale, METH_VARARGS, NULL},
    {"copy_spans", py_copy_spans, METH_VARARGS, NULL},
    {"join", py_join, METH_VARARGS, NULL},
    {"describe_segments", py_describe_segments, METH_VARARGS, NULL},
    {"fit_whole", py_fit_whole, METH_VARARGS, NULL},
    {"find_levels", py_find_levels, METH_VARARGS, NULL},
    {"look_up_indices", py_look_up_indices, METH_VARARGS, NULL},
    {"parse_integer_lines", py_parse_integer_lines, METH_VARARGS, NULL},
    {"copy_integer_lists", py_copy_integer_lists, METH_VARARGS, NULL},
    {"find_hashes", py_find_hashes, METH_VARARGS, NULL},
    {"find_spans", py_find_spans, METH_VARARGS, NULL},
    {"group_tar_members", py_group_tar_members, METH_VARARGS, NULL},
    {"tar_headers", py_tar_headers, METH_VARARGS, NULL},
#ifndef _WIN32
    {"read_file", py_read_file, METH_VARARGS, NULL},
#endif
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    halves = fastest_halves();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "INSTRUCTIONS", halves->name)) Py_CLEAR(module);
    if (module && PyModule_AddIntConstant(module, "INTERFACE", 6)) Py_CLEAR(module); /* See extension.py. */
    if (module && add_lender(module)) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED)) Py_CLEAR(module);
#endif
    return module;
}
