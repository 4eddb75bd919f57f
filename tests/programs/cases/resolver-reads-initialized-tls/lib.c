__thread int is_initialized __attribute__((tls_model("initial-exec"))) = 1;

static int before(void) { return 1; }
static int after(void) { return 2; }
static void *resolve(void) { return is_initialized ? after : before; }
int choose(void) __attribute__((ifunc("resolve")));
