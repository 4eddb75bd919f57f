int guarded(void) { return 0; }
