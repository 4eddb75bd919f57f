__thread int small = 5;
__thread int large[1 << 16] = {7};

int plain(void) { return 1; }
int also_plain(void) { return 2; }
__attribute__((aarch64_vector_pcs)) int variant(void) { return 3; }
__attribute__((aarch64_vector_pcs)) int also_variant(void) { return 4; }
