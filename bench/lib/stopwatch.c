/* Runs one command for each line of input, and answers with its nanoseconds, peak KiB and status.
 * Words are separated by tabs; those before the first empty one are the environment.
 * It is tiny and static so that starting the command costs, and counts, next to nothing. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(void)
{
    static char line[1 << 16], *words[1 << 12];
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    while (fgets(line, sizeof line, stdin)) {
        char *rest = line, **next = words, **volatile command = NULL;
        line[strcspn(line, "\n")] = 0;
        for (char *word; next < words + 4095 && (word = strsep(&rest, "\t")); next++) {
            *next = *word || command ? word : NULL;
            if (!*next)
                command = next + 1;
        }
        *next = NULL;

        struct rusage usage;
        int status;
        long long start = now();
        pid_t child = vfork();
        if (child == 0) {
            for (int descriptor = 0; descriptor < 3; descriptor++)
                dup2(null, descriptor);
            execve(command[0], command, words);
            _exit(127);
        }
        wait4(child, &status, 0, &usage);
        printf("%lld %ld %d\n", now() - start, usage.ru_maxrss, status);
        fflush(stdout);
    }
}
