#include <stdio.h>

int choose(void);

int main(void) { printf("%d\n", choose()); }
