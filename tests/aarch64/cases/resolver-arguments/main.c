/* Prints what its resolver was passed. */
#include <stdio.h>

static unsigned long seen[16], count;

static void nothing(void) {}

static void *resolve(unsigned long capabilities, const unsigned long *structure)
{
    seen[count++] = capabilities;
    for (unsigned long index = 0; index < structure[0] / 8; index++)
        seen[count++] = structure[index];
    return nothing;
}

void chosen(void) __attribute__((ifunc("resolve")));

int main(void)
{
    chosen();
    for (unsigned long index = 0; index < count; index++)
        printf("%lx\n", seen[index]);
}
