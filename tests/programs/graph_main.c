/* The end of a generated program. Its steps may call load() and report_all(). */
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <string.h>

static void *load(const char *path, int flags)
{
    void *handle = dlopen(path, flags);
    printf("%s: %s\n", path, handle ? "loaded" : dlerror());
    return handle;
}

static void *report_all(void *unused)
{
    report_prog();
    struct link_map *map;
    dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &map);
    for (; map; map = map->l_next) {
        char function[32];
        int index;
        if (sscanf(basename(map->l_name), "lib%d.so", &index) != 1)
            continue;
        sprintf(function, "report_lib%d", index);
        void *handle = dlopen(map->l_name, RTLD_LAZY | RTLD_NOLOAD);
        void (*report)(void) = dlsym(handle, function);
        Dl_info owner;
        dladdr(report, &owner);
        printf("%s in %s\n", owner.dli_sname, owner.dli_fname);
        report();
        dlclose(handle);
    }
    return unused;
}

int main(void)
{
    report_all(NULL);
    STEPS();
    pthread_t thread;
    pthread_create(&thread, NULL, report_all, NULL);
    pthread_join(thread, NULL);
}
