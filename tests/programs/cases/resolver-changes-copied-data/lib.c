extern int level;
static int seen;

static int chosen(void) { return seen; }

static void *resolve(void)
{
    seen = level;
    level = 5;
    return chosen;
}

static int indirect(void) __attribute__((ifunc("resolve")));

int pick(void) { return indirect(); }
