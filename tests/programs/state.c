/* Prints all that a program inherits from its caller. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void show(const char *path)
{
    FILE *file = fopen(path, "r");
    for (int byte; (byte = getc(file)) != EOF;)
        putchar(byte ? byte : '|');
    putchar('\n');
    fclose(file);
}

int main(int count, char **arguments, char **environment)
{
    for (int number = 0; number < 64; number++)
        if (fcntl(number, F_GETFD) >= 0)
            printf("descriptor %d: %x %x\n", number, fcntl(number, F_GETFD), fcntl(number, F_GETFL));
    sigset_t blocked, pending;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        printf("%d%d%d ", action.sa_handler == SIG_IGN, sigismember(&blocked, number),
               sigismember(&pending, number));
    }
    cpu_set_t processors;
    sched_getaffinity(0, sizeof processors, &processors);
    int death_signal;
    prctl(PR_GET_PDEATHSIG, &death_signal);
    printf("\nprocessors %d, children %d, alarm %u, personality %x, at the parent's death %d\n",
           CPU_COUNT(&processors), waitpid(-1, NULL, WNOHANG | __WALL), alarm(0), personality(-1),
           death_signal);
    printf("executed as %s with %d arguments\n", (char *)getauxval(AT_EXECFN), count);
    while (*arguments)
        puts(*arguments++);
    while (*environment)
        puts(*environment++);
    show("/proc/self/environ");
    show("/proc/self/cmdline");
    show("/proc/self/comm");
    show("/proc/self/limits");
    return 9;
}
