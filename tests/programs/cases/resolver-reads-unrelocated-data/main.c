#include <stdio.h>

int value, *pointer = &value;
int call_choice(void);

int main(void) { printf("%d\n", call_choice()); }
