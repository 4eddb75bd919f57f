/* Three threads each load a library, fork and unload it, 50 times. A fourth then executes echo,
 * after the main thread has exited. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREAD_COUNT = 3, ROUND_COUNT = 50 };
static pthread_t threads[THREAD_COUNT];
static _Atomic int load_count;

static void *load_repeatedly(void *index)
{
    char path[32];
    sprintf(path, "./lib%ld.so", (long)index);
    for (int round = 0; round < ROUND_COUNT; round++) {
        void *library = dlopen(path, RTLD_NOW);
        int *value = dlsym(library, "value"), status;
        pid_t child = fork();
        if (child == 0)
            _exit(*value);
        waitpid(child, &status, 0);
        load_count += WIFEXITED(status) && WEXITSTATUS(status) == 1;
        dlclose(library);
    }
    return NULL;
}

static void *execute_echo(void *unused)
{
    char text[32];
    for (int index = 0; index < THREAD_COUNT; index++)
        pthread_join(threads[index], NULL);
    sprintf(text, "%d loads", load_count);
    execlp("echo", "echo", text, NULL);
    exit(1);
}

int main(void)
{
    pthread_t last;
    for (long index = 0; index < THREAD_COUNT; index++)
        pthread_create(&threads[index], NULL, load_repeatedly, (void *)index);
    pthread_create(&last, NULL, execute_echo, NULL);
    pthread_exit(NULL);
}
