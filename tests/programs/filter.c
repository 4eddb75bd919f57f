/* usage: filter allow|deny 'NUMBER...' PROG ARG...
 * Runs PROG under seccomp. An allow-list kills for any other call; a denied call gives EPERM.
 * An allow-list also kills for arguments of mmap, mprotect and openat that ld.so never uses. */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct sock_filter *kill_for_bits(struct sock_filter *next, int call, int argument, unsigned bits)
{
    *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0);
    *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 3);
    *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * argument);
    *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JSET, bits, 0, 1);
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS);
    return next;
}

int main(int count, char **arguments)
{
    int allows = !strcmp(arguments[1], "allow");
    unsigned listed = allows ? SECCOMP_RET_ALLOW : SECCOMP_RET_ERRNO | EPERM;
    unsigned others = allows ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ALLOW;
    struct sock_filter code[256], *next = code;
    if (allows) {
        next = kill_for_bits(next, SYS_mmap, 3, ~(MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_DENYWRITE));
        next = kill_for_bits(next, SYS_openat, 2, ~O_CLOEXEC);
        next = kill_for_bits(next, SYS_openat, 0, ~AT_FDCWD);
#ifdef __x86_64__ /* On aarch64, ld.so turns BTI on with mprotect. */
        next = kill_for_bits(next, SYS_mprotect, 2, PROT_WRITE | PROT_EXEC);
#endif
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0);
    for (char *word = strtok(arguments[2], " \n"); word; word = strtok(NULL, " \n")) {
        *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, atoi(word), 0, 1);
        *next++ = (struct sock_filter)BPF_STMT(BPF_RET, listed);
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET, others);
    struct sock_fprog program = {next - code, code};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        return 99;
    execvp(arguments[3], arguments + 3);
    return 98;
}
