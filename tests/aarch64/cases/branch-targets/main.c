/* Prints which files' code is guarded, and what becomes of a call that skips a landing pad. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int guarded(void);

static int own(void) { return 0; }

static void *resolve(void)
{
    register long directory_fd __asm__("x0") = AT_FDCWD, name __asm__("x1") = (long)"resolved";
    register long mode __asm__("x2") = 0700, number __asm__("x8") = SYS_mkdirat;
    __asm__ volatile("svc 0" : "+r"(directory_fd) : "r"(name), "r"(mode), "r"(number));
    return own;
}

int chosen(void) __attribute__((ifunc("resolve")));

static int skip_landing_pad(int (*function)(void))
{
    int status;
    if (!fork())
        _exit(((int (*)(void))((char *)function + 4))());
    wait(&status);
    return WTERMSIG(status);
}

void _start(void)
{
    char line[4400], name[4400] = "";
    FILE *maps = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, maps)) {
        if (strstr(line, " r-xp "))
            strcpy(name, strchr(line, '/') && !strstr(line, "forelink-runtime") ? strrchr(line, '/') + 1 : "");
        if (strstr(line, "VmFlags:") && strstr(line, " bt ") && *name)
            printf("guarded: %s", name), *name = 0;
    }
    printf("signals %d %d\n", skip_landing_pad(guarded), skip_landing_pad(own));
    exit(chosen());
}
