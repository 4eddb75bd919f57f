#include <dlfcn.h>
#include <stdio.h>

int count(void);

static void count_in(const char *path)
{
    int (*function)(void) = dlsym(dlopen(path, RTLD_NOW), "count");
    printf("%s %d\n", path, function());
}

int main(void)
{
    count();
    count_in("./alias.so");
    count_in("./copy.so");
}
