#include <stdio.h>
#include <stdlib.h>

int from_data(void), from_code(void);

int main(void)
{
    printf("%d %d%s\n", from_data(), from_code(), getenv("LD_AUDIT") ? " audited" : "");
}
