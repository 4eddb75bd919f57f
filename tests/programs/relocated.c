/* Preloaded and linked with -z initfirst, it prints a digest of each object's data as the loader
 * left it, and ends the process. A pointer counts as its object and offset, so ASLR does not show. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

static struct object { unsigned long bias, start, end, data, data_end, origin; const char *name; } objects[1024];
static int count;

static int note(struct dl_phdr_info *info, size_t size, void *unused)
{
    struct object *object = &objects[count++];
    *object = (struct object){.bias = info->dlpi_addr, .start = -1, .name = info->dlpi_name};
    for (const Elf64_Phdr *load = info->dlpi_phdr; load < info->dlpi_phdr + info->dlpi_phnum; load++) {
        unsigned long start = object->bias + load->p_vaddr;
        if (load->p_type != PT_LOAD)
            continue;
        object->start = start < object->start ? start : object->start;
        object->end = start + load->p_memsz;
        if (load->p_flags & PF_W && !object->data)
            object->data = (start + 7) & -8, object->data_end = start + load->p_filesz,
            object->origin = start - load->p_offset;
    }
    return 0;
}

static unsigned long placed(unsigned long word)
{
    for (int index = 0; index < count; index++)
        if (objects[index].start <= word && word < objects[index].end)
            return word - objects[index].bias + ((unsigned long)index << 48);
    /* The stack and the loader's own memory lie elsewhere at each start. */
    return word >> 44 == 7 ? 7 : word;
}

__attribute__((constructor)) static void report(int argument_count, char **arguments)
{
    /* The tests start programs through it. */
    if (strcmp(arguments[0], "env") == 0)
        return;
    dl_iterate_phdr(note, NULL);
    for (struct object *object = objects; object < objects + count; object++) {
        unsigned long sum = 0;
        if (object->bias == getauxval(AT_BASE) || object->data == 0)
            continue;
        int file = open(*object->name ? object->name : "/proc/self/exe", O_RDONLY);
        char *bytes = mmap(NULL, object->data_end - object->origin, PROT_READ, MAP_PRIVATE, file, 0);
        close(file);
        for (unsigned long at = object->data; at + 8 <= object->data_end; at += 8) {
            /* A constant may look like a pointer in one start and not in the next. */
            unsigned long word = *(unsigned long *)at, first = *(unsigned long *)(bytes + (at - object->origin));
            sum = (sum ^ sum >> 29 ^ (word == first ? word : placed(word))) * 0x9e3779b97f4a7c15;
        }
        dprintf(1, "%s %016lx\n", object->name, sum);
    }
    _exit(0);
}
