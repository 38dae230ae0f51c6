/* Reads the headers of a tar archive, and groups its members into samples. */

#include "borrow.h"

enum { NO_SIZE = -1, WRONG_CHECKSUM = -2 };
enum { BLOCK = 512, SIZE = 124, CHECKSUM = 148, KIND = 156, MAGIC = 257, FOLDER = 345 };

static bool is_octal(uint8_t byte) { return byte >= '0' && byte <= '7'; }
static bool is_space(uint8_t byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

static size_t text_size(const uint8_t *field, size_t room) {
    const uint8_t *end = memchr(field, 0, room);
    return end ? (size_t)(end - field) : room;
}

/* A size is octal digits between spaces or, after the byte 0x80, binary. */
static int64_t parse_size(const uint8_t *field) {
    const int64_t largest = (int64_t)1 << 62;
    int64_t size = 0;
    if (field[0] == 0x80) {
        for (int i = 1; i < 12; i++) size = size >= largest >> 8 ? largest : size << 8 | field[i];
        return size;
    }
    const uint8_t *end = field + text_size(field, 12);
    while (field < end && is_space(*field)) field++;
    while (field < end && is_space(end[-1])) end--;
    if (field == end) return NO_SIZE;
    for (; field < end; size = 8 * size + (*field++ - '0'))
        if (!is_octal(*field)) return NO_SIZE;
    return size;
}

static bool has_right_checksum(const uint8_t *block) {
    uint32_t sum = 0, claimed = 0;
    for (int i = 0; i < BLOCK; i++) sum += block[i];
    for (int i = CHECKSUM; i < KIND; i++) {
        sum = sum - block[i] + ' ';
        if (is_octal(block[i])) claimed = 8 * claimed + (uint32_t)(block[i] - '0');
    }
    return sum == claimed;
}

static PyObject *name_of(const uint8_t *block) {
    char name[256];
    /* GNU tar keeps other things where ustar keeps the folder. */
    size_t folder = block[MAGIC] == 'u' && !block[MAGIC + 5] ? text_size(block + FOLDER, 155) : 0;
    memcpy(name, block + FOLDER, folder);
    if (folder) name[folder++] = '/';
    memcpy(name + folder, block, 100);
    return PyUnicode_DecodeUTF8(name, (Py_ssize_t)(folder + text_size(block, 100)), "surrogateescape");
}

PyObject *py_tar_headers(PyObject *module, PyObject *args) {
    Py_buffer data;
    long long position, stop, size = 0;
    if (!PyArg_ParseTuple(args, "y*LL", &data, &position, &stop)) return NULL;
    PyObject *found = PyList_New(0);
    while (found && size >= 0 && position >= 0 && position < stop && position <= data.len - BLOCK) {
        const uint8_t *block = (const uint8_t *)data.buf + position;
        if ((size = parse_size(block + SIZE)) >= 0 && !has_right_checksum(block)) size = WRONG_CHECKSUM;
        if (!append_new(found, Py_BuildValue("iNLL", block[KIND], name_of(block), position + BLOCK, size))) Py_CLEAR(found);
        position += (size + 2 * BLOCK - 1) / BLOCK * BLOCK;
    }
    PyBuffer_Release(&data);
    return found;
}

/* The place of the dot between key and field, or 0 for a name that is passed over. */
static Py_ssize_t find_dot(PyObject *name, Py_ssize_t length) {
    Py_ssize_t base = PyUnicode_FindChar(name, '/', 0, length, -1) + 1, dot = PyUnicode_FindChar(name, '.', base, length, 1);
    if (dot <= base) return 0;
    if (PyUnicode_ReadChar(name, 0) != '_' || PyUnicode_ReadChar(name, 1) != '_') return dot;
    Py_ssize_t end = base ? PyUnicode_FindChar(name, '/', 0, length, 1) : length;
    return PyUnicode_ReadChar(name, end - 1) == '_' && PyUnicode_ReadChar(name, end - 2) == '_' ? 0 : dot;
}

/* A field's name and list, by the way it is spelled. It gives a borrowed tuple. */
static PyObject *field_of(PyObject *spelling, PyObject *spellings, PyObject *fields) {
    PyObject *pair = PyDict_GetItem(spellings, spelling);
    if (pair) return pair;
    PyObject *name = PyObject_CallMethod(spelling, "lower", NULL);
    pair = name ? Py_BuildValue("NN", name, PyObject_CallMethod(fields, "setdefault", "O[]", name)) : NULL;
    bool kept = pair && !PyDict_SetItem(spellings, spelling, pair);
    Py_XDECREF(pair);
    return kept ? pair : NULL;
}

PyObject *py_group_tar_members(PyObject *module, PyObject *args) {
    PyObject *members, *keys, *starts, *shapes, *fields, *kind, *name, *start, *size;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &members)) return NULL;
    PyObject *result = Py_BuildValue("[][][]{}"), *spellings = PyDict_New();
    bool sound = result && spellings && PyArg_UnpackTuple(result, "", 4, 4, &keys, &starts, &shapes, &fields);
    long long shape = 0;
    for (Py_ssize_t i = 0, row = -1, length, dot; sound && i < PyList_Size(members); i++) {
        sound = PyArg_ParseTuple(PyList_GetItem(members, i), "OUOO", &kind, &name, &start, &size);
        if (!sound || !(dot = find_dot(name, length = PyUnicode_GetLength(name)))) continue;
        PyObject *key = PyUnicode_Substring(name, 0, dot), *spelling = PyUnicode_Substring(name, dot + 1, length);
        PyObject *field = key && spelling ? field_of(spelling, spellings, fields) : NULL;
        if ((sound = field) && (row < 0 || PyUnicode_Compare(key, PyList_GetItem(keys, row)))) {
            sound = !PyList_Append(keys, key) && !PyList_Append(starts, start) && !PyList_Append(shapes, Py_None);
            row++, shape = 0;
        }
        if (sound) {
            PyObject *own = PyTuple_GetItem(field, 1);
            PyObject *sum = PyLong_FromLongLong(shape += (uint32_t)PyObject_Hash(PyTuple_GetItem(field, 0)));
            sound = sum && !PyList_SetItem(shapes, row, sum) && append_new(own, PyLong_FromSsize_t(row)) &&
                    !PyList_Append(own, start) && !PyList_Append(own, size);
        }
        Py_XDECREF(key);
        Py_XDECREF(spelling);
    }
    Py_XDECREF(spellings);
    if (!sound) Py_CLEAR(result);
    return result;
}

static void fill_members(Bytes data, Bytes starts, const Bytes *members, size_t count) {
    for (size_t i = 0; i < count; i++) memcpy(members[i].data, data.data + load_int64(starts.data, i), members[i].size);
}

PyObject *py_copy_members(PyObject *module, PyObject *args) {
    PyObject *archive, *start_array, *size_array;
    if (!PyArg_ParseTuple(args, "OOO", &archive, &start_array, &size_array)) return NULL;
    Borrowed borrowed = room_for(3);
    Bytes data = borrow(&borrowed, archive, PyBUF_SIMPLE), starts = borrow(&borrowed, start_array, PyBUF_SIMPLE);
    Bytes sizes = borrow(&borrowed, size_array, PyBUF_SIMPLE);
    require(&borrowed, data.data && starts.size == sizes.size, "the members' arrays differ in size");
    size_t count = starts.size / 8, total = 0;
    Bytes *members = allocate(&borrowed, count + 1, sizeof(Bytes));
    PyObject *copies = borrowed.failed ? NULL : PyList_New(0);
    for (size_t i = 0; copies && i < count; i++) {
        uint64_t start = (uint64_t)load_int64(starts.data, i), size = (uint64_t)load_int64(sizes.data, i);
        require(&borrowed, start <= data.size && size <= data.size - start, "a member lies outside the data");
        PyObject *copy = borrowed.failed ? NULL : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
        if (append_new(copies, copy)) members[i] = (Bytes){(uint8_t *)PyBytes_AsString(copy), (size_t)size};
        else Py_CLEAR(copies);
        total += (size_t)size;
    }
    if (copies) WITHOUT_THE_GIL(total, fill_members(data, starts, members, count));
    PyMem_Free(members);
    give_back(&borrowed);
    return copies;
}
