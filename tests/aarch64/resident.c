/* Reads a page in the middle of a library if $TOUCH is set, and says whether that page is in memory. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

extern const volatile char table[];

int main(void)
{
    unsigned char is_resident = 0;
    const volatile char *byte = table + (16 << 20);
    if (getenv("TOUCH"))
        return !*byte;
    /* The reads may still be under way. */
    for (int tries = 0; tries < 20 && !is_resident; tries++, usleep(50000))
        mincore((void *)((long)byte & -getpagesize()), 1, &is_resident);
    puts(is_resident ? "resident" : "absent");
}
