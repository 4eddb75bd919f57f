/* Exits once the loader has finished, before any constructor. With an argument it first stops, so that
 * its mappings can be read. */
#include <signal.h>
#include <unistd.h>

static void exit_early(int argument_count)
{
    if (argument_count > 1)
        raise(SIGSTOP);
    _exit(0);
}

__attribute__((section(".preinit_array"), used)) static void (*const entry)(int) = exit_early;

int main(void)
{
    return 1;
}
