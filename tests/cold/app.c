// Touches known pages of a large library and of a data file.
//
// usage: app touch FIRST [INPUT]   64 pages of the library, 32 apart from FIRST, and 8 of DATA
//        app script               also reads all of the file that $MODULE names
//        app look                  the same from 0, then prints all that could show a prefetch
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

const volatile char *table(void);

static int entries(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

int main(int argc, char **argv) {
    int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");
    int first = argc > 2 ? atoi(argv[2]) : 0, sum = 0, data = open(DATA, O_RDONLY);
    char buffer[4096];
    for (int index = 0; index < 64; index++) sum += table()[(first + 32 * index) * 4096];
    for (int index = 0; index < 8; index++) pread(data, buffer, 100, (16 + 32 * index) * 4096);
    if (argc > 3 || !strcmp(argv[1], "script"))
        for (int input = open(argc > 3 ? argv[3] : getenv("MODULE"), O_RDONLY);
             read(input, buffer, sizeof buffer) > 0;) {}
    if (strcmp(argv[1], "look")) return sum == 123456;

    unsigned long pending[16] = {0}, blocked[16] = {0};
    sigpending((sigset_t *)pending);
    sigprocmask(SIG_BLOCK, 0, (sigset_t *)blocked);
    printf("threads %d, descriptors %d, child %d, pending %lx, blocked %lx\n", threads, descriptors,
           waitpid(-1, 0, WNOHANG | __WALL), pending[0], blocked[0]);
    fflush(stdout);
    if (fork() == 0) {
        struct flock lock = {.l_type = F_WRLCK};
        fcntl(data, F_GETLK, &lock);
        return puts(lock.l_type == F_UNLCK ? "unlocked" : "locked") < 0;
    }
    return wait(0) < 0;
}
