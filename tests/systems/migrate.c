/* A resolver moves the process to another processor. The kernel notes that in the rseq area, which
 * can lie among the thread-local data that a restore puts back after the resolvers. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>

__thread char aligned[8] __attribute__((aligned(256)));

static void call(long number, long first, long second, long third)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
}

static int processor(void)
{
    int number;
    call(SYS_getcpu, (long)&number, 0, 0);
    return number;
}

static void *resolve(void)
{
    long other = processor() == 0 ? 2 : 1;
    call(SYS_sched_setaffinity, 0, sizeof other, (long)&other);
    return processor;
}

static int moved_to(void) __attribute__((ifunc("resolve")));

int main(void)
{
    puts(sched_getcpu() == moved_to() ? "the same processor" : "another processor");
    return aligned[0];
}
