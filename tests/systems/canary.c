/* From glibc 2.44 on, the loader overwrites AT_RANDOM's bytes after it has derived the canary from them. */
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

int main(void) {
    unsigned long canary, random_word;
    __asm__("mov %%fs:0x28, %0" : "=r"(canary));
    memcpy(&random_word, (void *)getauxval(AT_RANDOM), sizeof random_word);
    printf("AT_RANDOM reveals the canary: %d\n", canary == (random_word & ~0xfful));
}
