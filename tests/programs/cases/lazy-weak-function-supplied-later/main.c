#include <dlfcn.h>

void call(void);

int main(void)
{
    dlopen("./plugin.so", RTLD_LAZY | RTLD_GLOBAL);
    call();
}
