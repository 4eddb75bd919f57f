// Uses the parts of a C++ program that rest on the loader's state, and prints what it finds.
// With -DLIBRARY it is the library that it links with, and the plug-in that it opens.
#include <dlfcn.h>
#include <link.h>
#include <netdb.h>
#include <pwd.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <thread>

extern "C" int count_and_throw(int);

#ifdef LIBRARY
static thread_local int calls = 40;
extern "C" int count_and_throw(int limit) {
    if (++calls > limit) throw std::runtime_error("past " + std::to_string(limit));
    return calls;
}
#else
static void exercise(int (*function)(int)) {
    try {
        for (;;) std::cout << function(42) << std::endl;
    } catch (const std::exception &error) {
        std::cout << error.what() << std::endl;
    }
}

static void *leave_by_unwinding(void *) {
    struct Guard {
        ~Guard() { std::cout << "unwound" << std::endl; }
    } guard;
    pthread_exit(nullptr);
}

static int list(dl_phdr_info *object, size_t, void *) {
    std::cout << object->dlpi_name << ' ' << object->dlpi_tls_modid << std::endl;
    return 0;
}

int main(int count, char **arguments) {
    exercise(count_and_throw);
    std::thread(exercise, count_and_throw).join();

    void *plugin = dlopen("libplugin.so", RTLD_LAZY);
    auto opened = reinterpret_cast<int (*)(int)>(dlsym(plugin, "count_and_throw"));
    std::thread(exercise, opened).join();
    exercise(opened);
    dl_iterate_phdr(list, nullptr);
    std::cout << dlclose(plugin) << !dlopen("libabsent.so", RTLD_NOW) << dlerror() << std::endl;

    pthread_t thread;
    pthread_create(&thread, nullptr, leave_by_unwinding, nullptr);
    pthread_join(thread, nullptr);

    // An owner is noted by its thread id, which the loader keeps.
    pthread_mutex_t mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    pthread_mutex_lock(&mutex);
    std::cout << (mutex.__data.__owner == getpid()) << std::endl;

    timespec now;
    passwd *user = getpwuid(0);
    std::cout << clock_gettime(CLOCK_MONOTONIC, &now) << (sched_getcpu() >= 0) << ' '
              << std::exp(count) << ' ' << (user ? user->pw_name : "nobody") << ' '
              << !strcmp(program_invocation_name, arguments[0]) << getauxval(AT_PAGESZ) << std::endl;

    int status;
    if (fork() == 0) _exit(7);
    wait(&status);
    std::cout << "probe done " << WEXITSTATUS(status) << std::endl;
}
#endif
