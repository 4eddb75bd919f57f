/* Prints where each of its PLT slots points before any call, and then makes the calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

extern char __ehdr_start[];
extern __thread int small, large[];
static __thread int own = 9;
int plain(void), also_plain(void);
__attribute__((aarch64_vector_pcs)) int variant(void), also_variant(void);

static unsigned long value(long tag)
{
    Elf64_Dyn *entry = _DYNAMIC;
    while (entry->d_tag != tag)
        entry++;
    return entry->d_un.d_val;
}

void report(void)
{
    Elf64_Rela *table = (void *)value(DT_JMPREL);
    for (Elf64_Rela *slot = table; slot < table + value(DT_PLTRELSZ) / sizeof *slot; slot++) {
        Dl_info symbol_info;
        if (ELF64_R_TYPE(slot->r_info) == R_AARCH64_JUMP_SLOT && dladdr(*(void **)(__ehdr_start + slot->r_offset), &symbol_info))
            printf("slot %ld: %s\n", slot - table, symbol_info.dli_sname ? symbol_info.dli_sname : "unbound");
    }
    printf("%d %d %d %d, %d %d %d\n", plain(), also_plain(), variant(), also_variant(), small, large[0], own++);
}
