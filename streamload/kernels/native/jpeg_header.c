/* Finds a JPEG's size and orientation in the segments before its pixels. */

#include "media.h"

enum { FIRST_FRAME = 0xC0, PROGRESSIVE_FRAME = 0xC2, FIRST_RESTART = 0xD0, SCAN = 0xDA, METADATA = 0xE1, FILL = 0xFF };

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

static int exif_orientation(Bytes exif) {
    static const uint8_t TYPE_SIZES[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 8};
    bool big = begins_with(exif, "MM\0*", 4), damaged = false;
    if (exif.size < 8 || !(big || begins_with(exif, "II*\0", 4))) return UNSURE;
    size_t table = number(exif.data + 4, 4, big);
    if (table > exif.size - 2 || number(exif.data + table, 2, big) > (exif.size - 2 - table) / 12) return UNSURE;
    int found = UNSTATED;
    for (size_t i = 0; i < number(exif.data + table, 2, big); i++) {
        const uint8_t *entry = exif.data + table + 2 + 12 * i;
        size_t type = number(entry + 2, 2, big), count = number(entry + 4, 4, big), value = number(entry + 8, 2, big);
        uint64_t size = (uint64_t)count * TYPE_SIZES[least(type, sizeof TYPE_SIZES - 1)];
        damaged |= size > 4 && number(entry + 8, 4, big) + size > exif.size; /* Pillow reads no further than this. */
        if (number(entry, 2, big) != 0x0112) continue;
        if (found || type != 3 || count != 1 || value < 1 || value > 8 || (damaged && value != UPRIGHT)) return UNSURE;
        found = (int)value;
    }
    return damaged && found == UPRIGHT ? UNSTATED : found;
}

bool is_jpeg(Bytes start, size_t size) { return begins_with(start, "\xFF\xD8\xFF", 3); }

JpegHeader read_jpeg_header(Bytes start) {
    JpegHeader header = {{0, 0}, UNSTATED};
    bool has_exif = false, in_xmp = false;
    for (size_t at = 2, size; is_jpeg(start, start.size); at += 2 + size) {
        if (start.size < at + 4) return (JpegHeader){.orientation = CUT_SHORT};
        uint8_t marker = start.data[at + 1];
        if (start.data[at] != FILL || marker == FILL || marker < FIRST_FRAME || (marker >= FIRST_RESTART && marker < SCAN)) break;
        if (marker == SCAN && (header.orientation || !in_xmp)) return header;
        if (marker == SCAN || (size = number(start.data + at + 2, 2, true)) < 2) break;
        if (size > start.size - at - 2) return (JpegHeader){.orientation = CUT_SHORT};
        Bytes segment = {start.data + at + 4, size - 2};
        if (marker <= PROGRESSIVE_FRAME && segment.size >= 5 && segment.data[0] == 8)
            header.size = (Size){number(segment.data + 1, 2, true), number(segment.data + 3, 2, true)};
        if (marker != METADATA) continue;
        if (!begins_with(segment, "Exif\0\0", 6)) in_xmp |= mentions(segment, "tiff:Orientation");
        else if (has_exif || (header.orientation = exif_orientation((Bytes){segment.data + 6, segment.size - 6})) == UNSURE) break;
        else has_exif = true;
    }
    return (JpegHeader){.orientation = UNSURE};
}
