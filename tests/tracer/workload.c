// Scenarios that print what a process can observe. The output must not depend on tracing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/sched.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sched.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t signal_count;
static void count_signal(int signal) { signal_count++; }

// Each call hits a breakpoint under both commands: in the loader, and in the library.
static void hit_breakpoint(void) { dlclose(dlopen("libm.so.6", RTLD_NOW)); }
static void hit_breakpoint_in_handler(int signal) { dlopen("libresolv.so.2", RTLD_NOW); }

static void *print_trap_state(void *label) {
    struct sigaction action;
    sigset_t mask;
    hit_breakpoint();
    sigaction(SIGTRAP, NULL, &action);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    const char *handler = action.sa_handler == SIG_DFL ? "default" : action.sa_handler == SIG_IGN ? "ignored" : "handled";
    printf("%s: %s, blocked %d, count %d\n", (char *)label, handler, sigismember(&mask, SIGTRAP), signal_count);
    return NULL;
}

static void run_in_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, function, argument);
    pthread_join(thread, NULL);
}

static void *raise_trap(void *label) {
    hit_breakpoint();
    raise(SIGTRAP);
    return print_trap_state(label);
}

static void test_trap_state(char *program) {
    sigset_t all, previous;
    sigfillset(&all);
    signal(SIGTRAP, count_signal);
    sigprocmask(SIG_BLOCK, &all, &previous);
    run_in_thread(print_trap_state, "blocked in a thread");
    raise_trap("pending");
    sigprocmask(SIG_SETMASK, &previous, NULL);
    print_trap_state("unblocked");
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = hit_breakpoint_in_handler, .sa_mask = all}, NULL);
    raise(SIGUSR1);
    raise_trap("after a handler");
    signal(SIGTRAP, SIG_IGN);
    raise_trap("ignored");
    run_in_thread(raise_trap, "ignored in a thread");
    execl(program, program, "trap-after-exec", NULL);
}

static double get_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// Sends `signal` to this process every 20 ms, until it is killed.
static pid_t start_sender(int signal) {
    pid_t parent = getpid(), child = fork();
    while (child == 0 && usleep(20000) == 0 && kill(parent, signal) == 0) {}
    if (child == 0) _exit(0);
    return child;
}

#define PRINT_WAIT(call) do { \
        double start = get_seconds(); \
        long result = call; \
        printf("%s: %ld %s, early %d\n", #call, result, result < 0 ? strerror(errno) : "", \
               get_seconds() - start < 0.19 && errno != EINTR); \
        errno = 0; \
    } while (0)

// A timeout that started again at each signal would never expire.
static void test_waits(int signal) {
    struct epoll_event event;
    struct timespec timeout = {0, 200000000};
    sigset_t none;
    int sockets[2], epoll = epoll_create(1), semaphore = semget(IPC_PRIVATE, 1, 0600);
    char byte;
    sigemptyset(&none);
    socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
    setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 200000}, sizeof(struct timeval));
    int timeout_ms = 200;
    if (signal == SIGUSR1) timeout_ms = 60000, timeout.tv_sec = 60;
    pid_t sender = start_sender(signal);
    PRINT_WAIT(epoll_wait(epoll, &event, 1, timeout_ms));
    PRINT_WAIT(epoll_pwait(epoll, &event, 1, timeout_ms, &none));
    PRINT_WAIT(sigtimedwait(&none, NULL, &timeout));
    PRINT_WAIT(semtimedop(semaphore, &(struct sembuf){.sem_op = -1}, 1, &timeout));
    if (signal != SIGUSR1) PRINT_WAIT(read(sockets[0], &byte, 1));
    semctl(semaphore, 0, IPC_RMID);
    kill(sender, SIGKILL);
}

static void test_long_write(void) {
    static unsigned buffer[1 << 18];
    int ends[2];
    pipe(ends);
    if (fork() == 0) {
        close(ends[1]);
        usleep(200000);
        size_t count = fread(buffer, sizeof *buffer, 1 << 18, fdopen(ends[0], "r"));
        for (unsigned index = 0; index < count; index++)
            if (buffer[index] != index) _exit(1);
        _exit(0);
    }
    for (unsigned index = 0; index < 1 << 18; index++) buffer[index] = index;
    pid_t sender = start_sender(SIGWINCH);
    int status;
    printf("wrote %zd\n", write(ends[1], buffer, sizeof buffer));
    wait(&status);
    printf("reader's status %d\n", status);
    kill(sender, SIGKILL);
}

static void test_daemon(void) {
    if (fork()) {
        usleep(100000);
        return;
    }
    struct epoll_event event;
    printf("epoll_wait %d\n", epoll_wait(epoll_create(1), &event, 1, 500));
    hit_breakpoint();
}

static void test_many_processes(void) {
    int ends[2], status, success_count = 0;
    pipe2(ends, O_CLOEXEC);
    for (int index = 0; index < 200; index++) {
        if (fork()) continue;
        dup2(ends[0], 0);
        execl("/bin/cat", "cat", NULL);
    }
    usleep(300000);
    close(ends[1]);
    while (wait(&status) > 0) success_count += status == 0;
    printf("%d\n", success_count);
}

// Real-time signals are queued, so a duplicate would be counted.
static void count_queued_signals(void) {
    sigset_t set;
    siginfo_t info;
    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN + 3);
    sigaddset(&set, SIGRTMIN + 4);
    sigprocmask(SIG_BLOCK, &set, NULL);
    close(creat("ready", 0600));
    while (sigwaitinfo(&set, &info) == SIGRTMIN + 3) printf("from the parent: %d\n", info.si_pid == getppid());
}

static void test_ptrace(void) {
    int status;
    pid_t child = fork();
    if (child == 0) _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) ? 1 : (hit_breakpoint(), 0));
    waitpid(child, &status, 0);
    printf("PTRACE_TRACEME: status %d\n", status);
    if ((child = fork()) == 0) pause();
    printf("PTRACE_SEIZE: %ld\n", ptrace(PTRACE_SEIZE, child, 0, 0));
    kill(child, SIGKILL);
}

static int end_thread(void *unused) { return 0; }

// Like the runtime's threads, it has its own descriptors.
static void run_untraced_thread(void) {
    static char stack[65536];
    static volatile pid_t id;
    int flags = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_UNTRACED | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
    clone(end_thread, stack + sizeof stack, flags, NULL, &id, NULL, &id);
    while (id) usleep(1000);
}

static void run_untraced_process(void) {
    struct clone_args arguments = {.flags = CLONE_UNTRACED, .exit_signal = SIGCHLD};
    int status = 0;
    if (syscall(SYS_clone3, &arguments, sizeof arguments) == 0) _exit(end_thread(NULL));
    wait(&status);
    printf("status %d\n", status);
}

int main(int argc, char **argv) {
    char *scenario = argv[1];
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!strcmp(scenario, "trap")) test_trap_state(argv[0]);
    else if (!strcmp(scenario, "trap-after-exec")) raise_trap("after exec");
    else if (!strcmp(scenario, "ignored-signal")) test_waits(SIGCHLD);
    else if (!strcmp(scenario, "handled-signal")) signal(SIGUSR1, count_signal), test_waits(SIGUSR1);
    else if (!strcmp(scenario, "long-write")) test_long_write();
    else if (!strcmp(scenario, "daemon")) test_daemon();
    else if (!strcmp(scenario, "many-processes")) test_many_processes();
    else if (!strcmp(scenario, "queued-signals")) count_queued_signals();
    else if (!strcmp(scenario, "ptrace")) test_ptrace();
    else if (!strcmp(scenario, "untraced-thread")) run_untraced_thread();
    else if (!strcmp(scenario, "untraced-clone3")) run_untraced_process();
    else if (!strcmp(scenario, "wait")) printf("wait %d\n", wait(NULL));
    else if (!strcmp(scenario, "undumpable")) prctl(PR_SET_DUMPABLE, 0), print_trap_state("undumpable");
    else if (!strcmp(scenario, "subreaper")) prctl(PR_SET_CHILD_SUBREAPER, 1), execvp(argv[2], argv + 2);
    else if (!strcmp(scenario, "pause")) close(creat("ready", 0600)), pause();
    else return 2;
    return 0;
}
