// The peer for page plans. Like ureadahead, it notes what mincore sees after a cold run, and reads
// that ahead from several threads. Build it with -static -pthread.
//
// usage: replay record DIRECTORY > LIST
//        replay play LIST CMD [ARG...]
#define _GNU_SOURCE
#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, STEP = 128 << 10, LONGEST = 256, THREADS = 16, MOST_RANGES = 1 << 16 };

static struct { long offset, length; char *path; } ranges[MOST_RANGES];
static int count;
static atomic_int next;

static int record(const char *path, const struct stat *status, int kind, struct FTW *) {
    if (kind != FTW_F || status->st_size == 0) return 0;
    long pages = (status->st_size + PAGE - 1) / PAGE;
    unsigned char *resident = malloc(pages);
    int file = open(path, O_RDONLY);
    void *memory = mmap(0, status->st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (mincore(memory, status->st_size, resident)) return 1;
    for (long first = 0, end; first < pages; first = end + (end == first)) {
        for (end = first; end < pages && end - first < LONGEST && resident[end] & 1;) end++;
        if (end > first) printf("%ld %ld %s\n", first * PAGE, (end - first) * PAGE, path);
    }
    free(resident);
    return munmap(memory, status->st_size) || close(file);
}

static void *play(void *) {
    for (int index; (index = next++) < count;) {
        int file = open(ranges[index].path, O_RDONLY);
        // The kernel may cut a range short, so each call asks for all the rest.
        for (long done = 0; done < ranges[index].length; done += STEP)
            readahead(file, ranges[index].offset + done, ranges[index].length - done);
        close(file);
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 3 && !strcmp(argv[1], "record")) return nftw(argv[2], record, 64, FTW_PHYS) != 0;
    FILE *list = argc > 3 ? fopen(argv[2], "re") : 0;
    if (!list) return 2;
    while (count < MOST_RANGES
           && fscanf(list, "%ld %ld %m[^\n]", &ranges[count].offset, &ranges[count].length,
                     &ranges[count].path) == 3)
        count++;
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) pthread_create(&threads[index], 0, play, 0);
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], 0);
    execvp(argv[3], argv + 3);
    return 127;
}
