/* Prints a constant as signed by this process, then unwinds and jumps out of signed frames. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <setjmp.h>
#include <stdio.h>

static jmp_buf back;

void inner(void)
{
    void *frames[16];
    Dl_info symbol_info;
    for (int index = 0, count = backtrace(frames, 16); index < count; index++)
        printf("frame %d: %s\n", index, dladdr(frames[index], &symbol_info) && symbol_info.dli_sname ? symbol_info.dli_sname : "?");
    longjmp(back, 1);
}

int main(void)
{
    register long pointer __asm__("x17") = 0x1000, modifier __asm__("x16") = 0;
    __asm__("pacia1716" : "+r"(pointer) : "r"(modifier));
    printf("signed %lx\n", pointer);
    if (!setjmp(back))
        inner();
    puts("returned");
}
