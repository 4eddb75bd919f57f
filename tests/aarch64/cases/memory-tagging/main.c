/* Prints the thread's tagging mode, and whether an allocation has a tag. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

int main(void)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    printf("mode %x, tagged %d\n", prctl(PR_GET_TAGGED_ADDR_CTRL, 0, 0, 0, 0), (unsigned long)malloc(16) >> 56 != 0);
}
