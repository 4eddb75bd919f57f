// Puts a frame from standard input on the screen, prints the time since reset, and keeps a copy.
//
// Under QEMU's -icount shift=0 the time-stamp counter is the guest's clock in nanoseconds. Unlike
// the kernel's clock, it includes the firmware and the kernel's decompression.
#include <err.h>
#include <stdio.h>
#include <time.h>
#include <x86intrin.h>

static char frame[1280 * 720 * 4];

static void put(const char *path) {
    FILE *file = fopen(path, "w");
    if (!file || fwrite(frame, sizeof frame, 1, file) != 1 || fclose(file)) err(1, "%s", path);
}

int main(int count, char **arguments) {
    if (count != 3) errx(2, "usage: show-frame SCREEN COPY");
    if (fread(frame, sizeof frame, 1, stdin) != 1) errx(1, "no whole frame came");
    put(arguments[1]);
    struct timespec uptime;
    clock_gettime(CLOCK_BOOTTIME, &uptime);
    printf("first frame: %llu ns after reset, uptime %ld.%09ld\n", __rdtsc(), uptime.tv_sec,
           uptime.tv_nsec);
    fflush(stdout);
    put(arguments[2]);
}
