/* The least that the kernel must do to give a process its libraries: open each file, make the stock
 * loader's mappings, and supply each private page that the loader writes. It checks nothing, reads no
 * cache and writes one byte for each page. Read-only private pages are built in one region, with huge
 * pages where they fit, and moved. floor.py generates the table from a stock process. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096ul
#define HUGE_PAGE (2ul << 20)

enum action { OPEN, MAP_FILE_PAGES, MAP_ZEROS, WRITE, PROTECT, MOVE };
struct step { enum action action; unsigned long offset, length, protection, source; const char *path; };

/* Defines SPAN, STAGING_SIZE and steps. */
#include "floor-table.h"

static char *map(char *address, unsigned long length, int protection, int file, unsigned long offset)
{
    int flags = MAP_PRIVATE | (address ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0);
    char *result = mmap(address, length, protection, flags, file, offset);
    if (result == MAP_FAILED)
        _exit(1);
    return result;
}

static void write_pages(char *address, unsigned long length)
{
    if (length > PAGE)
        madvise(address, length, MADV_POPULATE_WRITE);
    for (unsigned long offset = 0; offset < length; offset += PAGE)
        ((volatile char *)address)[offset] = 1;
}

int main(void)
{
    char *staging = map(0, STAGING_SIZE + HUGE_PAGE + PAGE, PROT_READ | PROT_WRITE, -1, 0);
    staging += -(uintptr_t)staging % HUGE_PAGE;
    if (STAGING_SIZE >= HUGE_PAGE)
        madvise(staging, STAGING_SIZE / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    write_pages(staging, STAGING_SIZE);
    mprotect(staging, STAGING_SIZE, PROT_READ);
    char *base = map(0, SPAN, PROT_NONE, -1, 0);
    munmap(base, SPAN);

    int file = -1;
    for (const struct step *step = steps; step < steps + sizeof steps / sizeof *steps; step++) {
        char *address = base + step->offset;
        switch (step->action) {
        case OPEN:
            if (file >= 0)
                close(file);
            if ((file = open(step->path, O_RDONLY | O_CLOEXEC)) < 0)
                _exit(1);
            break;
        case MAP_FILE_PAGES: map(address, step->length, step->protection, file, step->source); break;
        case MAP_ZEROS: map(address, step->length, step->protection, -1, 0); break;
        case WRITE: write_pages(address, step->length); break;
        case PROTECT: mprotect(address, step->length, step->protection); break;
        case MOVE:
            if (mremap(staging + step->source, step->length, step->length, MREMAP_MAYMOVE | MREMAP_FIXED, address) == MAP_FAILED)
                _exit(1);
            break;
        }
    }
    _exit(0);
}
