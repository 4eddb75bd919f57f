/* Carries out its arguments. Each is a letter, a library's digit, and flags.
   o: dlopen   m: dlmopen   c: dlclose   r: call the library's report   t: load from threads */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static void *open_library(const char *word) {
    char path[] = "./lib?.so";
    path[5] = word[1];
    int mode = (strchr(word, 'N') ? RTLD_NOW : RTLD_LAZY) | (strchr(word, 'G') ? RTLD_GLOBAL : 0)
        | (strchr(word, 'D') ? RTLD_DEEPBIND : 0);
    return *word == 'm' ? dlmopen(LM_ID_NEWLM, path, RTLD_NOW) : dlopen(path, mode);
}

static unsigned report(void *library) {
    return library ? ((unsigned (*)(void))dlsym(library, "report"))() : 0;
}

static int list(struct dl_phdr_info *object, size_t size, void *unused) {
    const char *name = strrchr(object->dlpi_name, '/');
    if (name && strlen(name) == strlen("/lib?.so"))
        putchar(name[4]);
    return 0;
}

/* Which load comes first is left to chance, so only that each works is checked. */
static void *churn(void *word) {
    for (int round = 0; round < 20; round++) {
        void *library = open_library(word);
        if (!library)
            return word;
        report(library);
        dlclose(library);
    }
    return NULL;
}

int main(int count, char **words) {
    void *handles[128] = {0};
    setbuf(stdout, NULL);
    for (char **word = words + 1; *word; word++) {
        void **handle = &handles[(int)(*word)[1]];
        printf("\n%s: ", *word);
        if (**word == 'r') {
            printf("%x", report(*handle));
        } else if (**word == 'c' && *handle) {
            dlclose(*handle);
            *handle = NULL;
        } else if (**word == 'm') {
            void *library = open_library(*word);
            printf("%x", report(library));
            if (library)
                dlclose(library);
        } else if (**word == 'o' && !*handle && !(*handle = open_library(*word))) {
            fputs(dlerror(), stdout);
        } else if (**word == 't') {
            char *loads[] = {*word, *word, "o1N", "o2"};
            pthread_t threads[4];
            void *failed;
            freopen("/dev/null", "w", stdout);
            for (int index = 0; index < 4; index++)
                pthread_create(&threads[index], NULL, churn, loads[index]);
            for (int index = 0; index < 4; index++)
                if (pthread_join(threads[index], &failed) || failed)
                    return 1;
        }
        putchar(' ');
        dl_iterate_phdr(list, NULL);
    }
}
