#include <stdio.h>

__attribute__((weak)) const char *late(void);

void call(void) { puts(late()); }
