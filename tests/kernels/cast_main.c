/* Casts standard input to standard output, so that the loops can be tested on a processor that has no Python here.
 *
 *     cast_main plain|fastest SOURCE_TYPE TARGET_TYPE
 *
 * It names its instruction set on standard error, and exits with 1 if a value overflows.
 */

#include <stdio.h>

#include "kernels.h"

static uint8_t source[1 << 23], target[1 << 24];

int main(int count, char **arguments) {
    if (count != 4) return 2;
    const Halves *halves = strcmp(arguments[1], "plain") ? fastest_halves() : &PLAIN_HALVES;
    Cast cast;
    if (!find_cast(halves, arguments[2], arguments[3], &cast)) return 2;
    fputs(halves->name, stderr);
    size_t values = fread(source, cast.source_size, sizeof target / 16, stdin);
    if (!run_cast(&cast, source, target, values)) return 1;
    fwrite(target, cast.target_size, values, stdout);
    return 0;
}
