/* Has libsndfile decode a recording from memory. Through soundfile, each few kB of it would be a call to Python. */

#include <stdio.h>

#include "media.h"

enum { READ = 0x10, GET_LOG = 0x1001, CODEC = 0xFFFF, LAST_LOSSLESS_CODEC = 7, LARGEST_FILE = 1 << 22 };

typedef struct {
    Bytes data;
    int64_t place;
} Cursor;

static int64_t size_of(Cursor *file) { return (int64_t)file->data.size; }
static int64_t tell(Cursor *file) { return file->place; }

static int64_t seek(int64_t offset, int whence, Cursor *file) {
    int64_t from = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? file->place : size_of(file);
    return offset < -from || offset > INT64_MAX - from ? -1 : (file->place = from + offset);
}

static int64_t read_bytes(void *out, int64_t count, Cursor *file) {
    if (count > size_of(file) - file->place) count = size_of(file) - file->place;
    if (count <= 0) return 0;
    memcpy(out, file->data.data + file->place, (size_t)count);
    file->place += count;
    return count;
}

bool is_short_sound(Bytes start, size_t size) {
    return size <= LARGEST_FILE && (begins_with(start, "fLaC", 4) || begins_with(start, "RIFF", 4));
}

Outcome decode_sound(const Libsndfile *library, Bytes file, Bytes out, Sound *sound) {
    if (!is_short_sound(file, file.size)) return REFUSED;
    struct {
        int64_t (*size)(Cursor *);
        int64_t (*seek)(int64_t, int, Cursor *);
        int64_t (*read)(void *, int64_t, Cursor *), (*write)(void *, int64_t, Cursor *);
        int64_t (*tell)(Cursor *);
    } calls = {size_of, seek, read_bytes, NULL, tell};
    struct {
        int64_t frames;
        int rate, channels, format, sections, seekable;
    } info = {0};
    Cursor cursor = {file, 0};
    void *handle = library->open_virtual(&calls, READ, &info, &cursor);
    if (!handle) return REFUSED;
    Outcome outcome = REFUSED;
    if ((info.format & CODEC) <= LAST_LOSSLESS_CODEC && info.frames > 0 && info.channels > 0 && info.rate > 0) {
        if ((uint64_t)info.frames > out.size / sizeof(float) / (size_t)info.channels) outcome = NO_ROOM;
        else if (library->readf_float(handle, (float *)out.data, info.frames) == info.frames && !library->error(handle)) outcome = DECODED;
    }
    *sound = (Sound){outcome == DECODED ? info.frames : 0, info.rate, info.channels, ""};
    if (file.data[0] == 'R') library->command(handle, GET_LOG, sound->log, sizeof sound->log - 1);
    library->close(handle);
    return outcome;
}
