/* Reads the header of a tar member. */

#include "kernels.h"

enum { SIZE = 124, CHECKSUM = 148, KIND = 156, MAGIC = 257, FOLDER = 345 };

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

void parse_tar_header(const uint8_t block[TAR_BLOCK], TarHeader *header) {
    uint32_t sum = 0, claimed = 0;
    for (int i = 0; i < TAR_BLOCK; i++) sum += block[i];
    for (int i = CHECKSUM; i < KIND; i++) {
        sum = sum - block[i] + ' ';
        if (is_octal(block[i])) claimed = 8 * claimed + (uint32_t)(block[i] - '0');
    }
    header->kind = block[KIND];
    header->size = parse_size(block + SIZE);
    if (header->size >= 0 && sum != claimed) header->size = WRONG_CHECKSUM;

    /* GNU tar keeps other things where ustar keeps the folder. */
    size_t folder = block[MAGIC] == 'u' && !block[MAGIC + 5] ? text_size(block + FOLDER, 155) : 0;
    memcpy(header->name, block + FOLDER, folder);
    if (folder) header->name[folder++] = '/';
    size_t own = text_size(block, 100);
    memcpy(header->name + folder, block, own);
    header->name_size = folder + own;
}
