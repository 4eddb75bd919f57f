/* usage: chroot-exec ROOT PROG [ARG...]. Linked statically, so that FORELINK applies only to PROG. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments)
{
    const char *directory = getenv("START_DIRECTORY");
    if (count > 2 && chroot(arguments[1]) == 0 && chdir(directory ? directory : "/") == 0)
        execv(arguments[2], arguments + 2);
    perror("chroot-exec");
    return 127;
}
