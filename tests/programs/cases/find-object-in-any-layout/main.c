/* Prints which object _dl_find_object gives for each loaded segment. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

static int look_up(struct dl_phdr_info *object, size_t size, void *unused)
{
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        struct dl_find_object found;
        if (segment->p_type != PT_LOAD)
            continue;
        int failed = _dl_find_object((char *)object->dlpi_addr + segment->p_vaddr, &found);
        printf("'%s' in '%s'\n", basename(object->dlpi_name), failed ? "nothing" : basename(found.dlfo_link_map->l_name));
    }
    return 0;
}

int main(void) { return dl_iterate_phdr(look_up, NULL); }
