static int one(void) { return 1; }
static int two(void) { return 2; }
static int (*volatile pointer)(void) = VERSION;

int from_data(void) { return pointer(); }
int from_code(void) { return VERSION(); }
