// Something for debuggers and sanitizers to find. With -DLIBRARY it is its library.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *visit(void *scenario);

#ifdef LIBRARY
__thread int visits = 41;
static volatile int shared;

void *visit(void *scenario) {
    visits++;
    int *volatile word = malloc(sizeof *word);
    if (!strcmp(scenario, "overflow")) word[1] = 1;
    if (!strcmp(scenario, "leak") || !strcmp(scenario, "crash")) word = NULL;
    if (!strcmp(scenario, "crash")) *word = 1;
    if (!strcmp(scenario, "race")) shared++, usleep(50000), shared++;
    if (!strcmp(scenario, "spin"))
        for (int round = 0; round < 200000000; round++) shared++;
    free(word);
    printf("visits: %d\n", visits);
    if (!strcmp(scenario, "wait")) fflush(stdout), pause();
    return NULL;
}
#else
int main(int count, char **arguments) {
    getppid();
    pthread_t thread;
    int races = !strcmp(arguments[count - 1], "race");
    if (races) pthread_create(&thread, NULL, visit, "race");
    visit(arguments[count - 1]);
    if (races) pthread_join(thread, NULL);
}
#endif
