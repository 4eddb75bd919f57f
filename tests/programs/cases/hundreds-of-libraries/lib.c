#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static __thread void *volatile own = puts;

__attribute__((constructor)) static void announce(void)
{
    Dl_info info;
    dladdr(announce, &info);
    printf("%s %d\n", basename(info.dli_fname), own == puts);
}
