// Workloads for the follower. Each exits with 0 when it saw what it would see untraced.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char *true_argv[] = {"/bin/true", 0};
static volatile int caught;
static void count(int signal) { caught++; }
static void *nothing(void *unused) { return 0; }
static void *exec_true(void *unused) { execv(true_argv[0], true_argv); abort(); }
static void *fork_for_ever(void *unused) { for (;;) if (!fork()) _exit(0); else wait(0); }

int main(int argc, char **argv) {
    pthread_t thread;
    pid_t child;
    int status;
    if (!strcmp(argv[1], "family")) {
        for (int i = 0; i < 3; i++) pthread_create(&thread, 0, nothing, 0), pthread_join(thread, 0);
        if (!fork()) _exit(0);
        wait(0);
        posix_spawn(&child, true_argv[0], 0, 0, true_argv, environ);
        wait(0);
        pthread_create(&thread, 0, exec_true, 0);
        pause();
    }
    if (!strcmp(argv[1], "signals")) {
        int signals[] = {SIGUSR1, SIGRTMIN + 3, SIGTRAP};
        for (int i = 0; i < 3; i++) signal(signals[i], count), raise(signals[i]);
        if (caught != 3) return 1;
        raise(SIGRTMIN);
    }
    if (!strcmp(argv[1], "stop")) {
        if (!(child = fork())) raise(SIGSTOP), _exit(7);
        if (waitpid(child, &status, WUNTRACED) != child || !WIFSTOPPED(status)) return 1;
        usleep(100000);
        if (waitpid(child, &status, WNOHANG)) return 2;
        kill(child, SIGCONT);
        return waitpid(child, &status, 0) != child || WEXITSTATUS(status) != 7;
    }
    if (!strcmp(argv[1], "exit-while-forking")) {
        for (int i = 0; i < 4; i++) pthread_create(&thread, 0, fork_for_ever, 0);
        usleep(3000);
        return 0;
    }
    return 9;
}
