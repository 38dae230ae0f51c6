/* Has libjpeg-turbo decode a crop's region, row by row into a scaler.
 *
 * The library is Pillow's, so a build needs no header of it. What this uses of its structures is their beginning, which
 * is the same in all versions of its interface. The library itself tells its version and the size of the whole. */

#include <setjmp.h>
#include <stdlib.h>

#include "media.h"

enum { GREY = 1, RGB = 2, YCBCR = 3, RGBA = 12 };
/* Colours are smoothed between neighbours, so a region's edge is only right with some pixels beyond it. */
enum { MARGIN = 4 };

typedef struct {
    void (*fail)(Decompressor *);
    void (*report)(Decompressor *, int level);
    void *other_functions[3];
    int code, numbers[20];
    void *rest[64];
    jmp_buf escape;
} Errors;

struct Decompressor {
    Errors *errors;
    void *memory, *progress, *client;
    int is_decompressor, state;
    void *source;
    unsigned width, height;
    int components, stored_colors, colors;
    unsigned scale_numerator, scale_denominator;
    double gamma;
    int options[12];
    unsigned out_width, out_height;
    int out_components[2];
    void *rest[256];
};

static void fail(Decompressor *jpeg) { longjmp(jpeg->errors->escape, 1); }

static void report(Decompressor *jpeg, int level) {
    if (level < 0) fail(jpeg); /* It is a warning. */
}

static bool created(const Libjpeg *library, Decompressor *jpeg, int version, int size) {
    if (setjmp(jpeg->errors->escape)) return false;
    library->create(jpeg, version, (size_t)size);
    return true;
}

/* The library refuses a wrong version, and then a wrong size, each time with the number that it expects. */
static bool create(const Libjpeg *library, Decompressor *jpeg) {
    if (created(library, jpeg, 0, 0)) return false;
    int version = jpeg->errors->numbers[0];
    if (created(library, jpeg, version, 0)) return false;
    int size = jpeg->errors->numbers[0];
    return (size_t)size <= sizeof *jpeg && created(library, jpeg, version, size);
}

static size_t number(const uint8_t *bytes, int size, bool big_endian) {
    size_t value = 0;
    for (int i = 0; i < size; i++) value = value << 8 | bytes[big_endian ? i : size - 1 - i];
    return value;
}

static bool mentions(Bytes data, const char *text) {
    for (size_t size = strlen(text); data.size >= size; data.data++, data.size--)
        if (*data.data == (uint8_t)*text && begins_with(data, text, size)) return true;
    return false;
}

enum { UNSTATED, UPRIGHT, UNSURE };

static int exif_orientation(Bytes exif) {
    bool big = begins_with(exif, "MM\0*", 4);
    if (exif.size < 8 || !(big || begins_with(exif, "II*\0", 4))) return UNSURE;
    size_t table = number(exif.data + 4, 4, big);
    if (table > exif.size - 2 || number(exif.data + table, 2, big) > (exif.size - 2 - table) / 12) return UNSURE;
    int found = UNSTATED;
    for (size_t i = 0; i < number(exif.data + table, 2, big); i++) {
        const uint8_t *entry = exif.data + table + 2 + 12 * i;
        if (number(entry, 2, big) != 0x0112) continue;
        if (number(entry + 2, 2, big) != 3 || number(entry + 4, 4, big) != 1 || number(entry + 8, 2, big) != 1) return UNSURE;
        found = UPRIGHT;
    }
    return found;
}

/* Whether it plainly needs no turn. Pillow judges all others. */
static bool is_upright(Bytes file) {
    int exif = UNSTATED;
    bool in_xmp = false;
    for (size_t at = 2, size; file.size >= at + 4 && file.data[at] == 0xFF; at += 2 + size) {
        if (file.data[at + 1] == 0xDA) return exif == UPRIGHT || !in_xmp;
        if ((size = number(file.data + at + 2, 2, true)) < 2 || size > file.size - at - 2 || file.data[at + 1] == 0xFF) break;
        Bytes segment = {file.data + at + 4, size - 2};
        if (file.data[at + 1] != 0xE1) continue;
        if (!begins_with(segment, "Exif\0\0", 6)) in_xmp |= mentions(segment, "tiff:Orientation");
        else if ((exif = exif_orientation((Bytes){segment.data + 6, segment.size - 6})) == UNSURE) break;
    }
    return false;
}

static void read_line(const Libjpeg *library, Decompressor *jpeg, uint8_t *line) {
    if (library->read(jpeg, &line, 1) != 1) fail(jpeg);
}

static bool read_crop(const Libjpeg *library, Decompressor *jpeg, Bytes file, const Framing *framing, uint64_t key, Scaler *scaler) {
    if (setjmp(jpeg->errors->escape)) return false;
    library->mem_src(jpeg, file.data, (unsigned long)file.size);
    library->read_header(jpeg, true);
    bool has_colors = jpeg->stored_colors == RGB || jpeg->stored_colors == YCBCR;
    if (jpeg->stored_colors != GREY && (!has_colors || framing->channels == 1)) return false;
    if ((uint64_t)jpeg->height * jpeg->width > framing->max_pixels) return false;
    Cut cut = choose_cut(framing, (Size){jpeg->height, jpeg->width}, key);
    Box box = cut.box;
    jpeg->colors = RGBA, jpeg->scale_numerator = 1, jpeg->scale_denominator = cut.shrink;
    library->start(jpeg);
    size_t height = jpeg->out_height, whole_width = jpeg->out_width;
    if (jpeg->out_components[1] != PIXEL || box.top + box.height > height || box.left + box.width > whole_width) return false;

    unsigned left = (unsigned)(box.left - least(box.left, MARGIN));
    unsigned width = (unsigned)least(box.left + box.width + MARGIN, whole_width) - left;
    library->crop(jpeg, &left, &width); /* It moves `left` back to where a block begins. */
    if (!open_scaler(scaler, (Size){box.height, box.width}, framing->size, cut.flip, whole_width)) return false;
    if (box.top) library->skip(jpeg, (unsigned)box.top);
    for (size_t y = 0; y < box.height; y++) {
        read_line(library, jpeg, scaler->lines[y % 2]);
        if (y % 2 || y + 1 == box.height) scale_lines(scaler, y - y % 2, box.left - left);
    }
    /* Damage within the crop often shows only at the file's end. A skip to the very end would not look there. */
    size_t below = height - box.top - box.height;
    if (below > 1) library->skip(jpeg, (unsigned)below - 1);
    if (below) read_line(library, jpeg, scaler->lines[0]);
    return library->finish(jpeg);
}

bool is_jpeg(Bytes start, size_t size) { return begins_with(start, "\xFF\xD8\xFF", 3); }

bool decode_jpeg(const Libjpeg *library, Bytes file, const Framing *framing, uint64_t key, uint8_t *out) {
    if (!is_jpeg(file, file.size) || !is_upright(file)) return false;
    Errors errors;
    Decompressor jpeg = {.errors = library->std_error(&errors)};
    errors.fail = fail, errors.report = report;
    if (!create(library, &jpeg)) return false;
    Scaler scaler = {0};
    bool decoded = read_crop(library, &jpeg, file, framing, key, &scaler);
    if (decoded) write_planes(&scaler, framing->channels, out);
    close_scaler(&scaler);
    library->destroy(&jpeg);
    return decoded;
}
