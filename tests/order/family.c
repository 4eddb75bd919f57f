// Calls one function in each context that a recording must reach.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define TEN(f, n) f(n##0) f(n##1) f(n##2) f(n##3) f(n##4) f(n##5) f(n##6) f(n##7) f(n##8) f(n##9)
#define HUNDRED(f) TEN(f, 0) TEN(f, 1) TEN(f, 2) TEN(f, 3) TEN(f, 4) TEN(f, 5) TEN(f, 6) TEN(f, 7) TEN(f, 8) TEN(f, 9)
#define DEFINE(n) int raced##n(int x) { return x + 1; }
#define CALL(n) sum = raced##n(sum);
HUNDRED(DEFINE)

void never(void) {}
void in_fork(void) {}
void in_vfork(void) {}
void in_exec(void) {}
void in_daemon(void) {}
void in_handler(int signal) { puts("handled"), exit(0); }

static pthread_barrier_t barrier;
static void *race(void *unused) {
    long sum = 0;
    pthread_barrier_wait(&barrier);
    HUNDRED(CALL)
    return (void *)sum;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    if (!strcmp(mode, "exec")) return in_exec(), 0;
    if (!strcmp(mode, "daemon")) {
        if (fork()) return 0;
        while (access("go", F_OK)) usleep(1000);
        return in_daemon(), puts("survived"), 0;
    }
    if (!strcmp(mode, "trap")) {
        sysv_signal(SIGTRAP, in_handler);
#ifdef __aarch64__
        __asm__("brk #0");
#else
        __asm__("int3");
#endif
        return 1;
    }

    pthread_t threads[8];
    long total = 0, sum;
    pthread_barrier_init(&barrier, 0, 8);
    for (int i = 0; i < 8; i++) pthread_create(&threads[i], 0, race, 0);
    for (int i = 0; i < 8; i++) pthread_join(threads[i], (void **)&sum), total += sum;
    for (int i = 0; i < 2; i++) {
        if (!fork()) in_fork(), _exit(0);
        wait(0);
    }
    in_fork();
    if (!vfork()) in_vfork(), execl(argv[0], argv[0], "exec", NULL), _exit(1);
    wait(0);
    for (int i = 0; i < 2; i++) {
        void *plugin = dlopen("./libplugin.so", RTLD_NOW);
        ((void (*)(void))dlsym(plugin, i ? "second_load" : "first_load"))();
        dlclose(plugin);
    }
    printf("%ld\n", total);
    return 3;
}
