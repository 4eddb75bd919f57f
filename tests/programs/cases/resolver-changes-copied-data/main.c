#include <stdio.h>

extern int level;
int pick(void);

int main(void) { printf("the resolver saw %d and left %d\n", pick(), level); }
