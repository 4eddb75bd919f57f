extern int value, *pointer;

static int before(void) { return 1; }
static int after(void) { return 2; }
static void *resolve(void) { return pointer == &value ? after : before; }
static int choose(void) __attribute__((ifunc("resolve")));

int (*get_choice)(void) = choose;
int call_choice(void) { return get_choice(); }
