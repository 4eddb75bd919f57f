// Starts a command under conditions that a prefetch must respect.
//
// usage: under strict CMD...     a filter kills it for each call of a parallel replay
//        under lenient CMD...    a filter allows everything
//        under lock FILE CMD...  it holds a record lock on FILE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define KILL(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)

int main(int argc, char **argv) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        KILL(fadvise64), KILL(clone), KILL(futex), KILL(getpid), KILL(tgkill), KILL(sched_yield),
        KILL(getrusage), KILL(readahead), KILL(mincore), KILL(userfaultfd),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (!strcmp(argv[1], "lenient")) filter = (struct sock_fprog){1, rules + filter.len - 1};
    if (!strcmp(argv[1], "lock")) {
        if (fcntl(open(argv++[2], O_RDONLY), F_SETLK, &(struct flock){.l_type = F_RDLCK})) return 2;
    } else if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &filter)) {
        return 2;
    }
    execvp(argv[2], argv + 2);
    return 127;
}
