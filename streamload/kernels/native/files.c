/* Reads ranges of a file in one call. From Python that takes four system calls, and each must wait to get the GIL
 * back from the training loop. */

#ifndef _WIN32

#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE
#define _FILE_OFFSET_BITS 64

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernels.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { LARGEST_READ = 1 << 30 }; /* Some systems refuse 2 GB or more. */

static int read_open_file(int descriptor, const FileRange *ranges, size_t range_count, FileRead *result) {
    result->count = 0;
    for (const FileRange *range = ranges; range < ranges + range_count; range++)
        for (size_t done = 0; done < range->target.size;) {
            size_t size = range->target.size - done < LARGEST_READ ? range->target.size - done : LARGEST_READ;
            ssize_t count = pread(descriptor, range->target.data + done, size, (off_t)((uint64_t)range->offset + done));
            if (!count) break;
            if (count < 0 && errno != EINTR) return errno;
            if (count > 0) done += (size_t)count, result->count += (size_t)count;
        }
    /* Asking last also shows a change that was made during the read. */
    struct stat status;
    if (fstat(descriptor, &status)) return errno;
    result->file_size = status.st_size;
    result->modified_seconds = status.st_mtim.tv_sec;
    result->modified_nanoseconds = status.st_mtim.tv_nsec;
    return 0;
}

int read_file(const char *path, const FileRange *ranges, size_t count, FileRead *result) {
    int descriptor;
    while ((descriptor = open(path, O_RDONLY | O_CLOEXEC)) < 0)
        if (errno != EINTR) return errno;
    int error = read_open_file(descriptor, ranges, count, result);
    close(descriptor);
    return error;
}

Bytes read_if(const char *path, Wanted is_wanted) {
    /* A pipe must not be waited for here. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return (Bytes){NULL, 0};
    FileRange whole = {0};
    FileRead result = {0};
    uint8_t start[4] = {0};
    bool sound = !read_open_file(descriptor, &(FileRange){0, {start, sizeof start}}, 1, &result);
    size_t size = (size_t)result.file_size;
    if (sound && is_wanted((Bytes){start, result.count}, size) && (whole.target = (Bytes){malloc(size), size}).data)
        sound = !read_open_file(descriptor, &whole, 1, &result) && result.count == size;
    close(descriptor);
    return (Bytes){whole.target.data, sound && whole.target.data ? size : 0};
}

Bytes read_start(const char *path, size_t size) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return (Bytes){NULL, 0};
    uint8_t *data = malloc(size);
    ssize_t count = data ? pread(descriptor, data, size, 0) : 0;
    close(descriptor);
    return (Bytes){data, count > 0 ? (size_t)count : 0};
}

#else

#include "kernels.h"

Bytes read_if(const char *path, Wanted is_wanted) { return (Bytes){NULL, 0}; }
Bytes read_start(const char *path, size_t size) { return (Bytes){NULL, 0}; }

#endif
