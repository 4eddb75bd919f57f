/* Maps $PROGRAM and its interpreter itself and starts them, as Wine's preloader does. Link it statically. */
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct image {
    uintptr_t base, entry, headers, header_count;
    const char *interpreter;
};

static struct image map_image(const char *path) {
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    uintptr_t page_size = getpagesize();
    int file = open(path, O_RDONLY);
    if (file < 0 || read(file, &header, sizeof header) != sizeof header) err(1, "cannot read %s", path);
    char *base = mmap(NULL, 16 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct image image = {(uintptr_t)base, (uintptr_t)base + header.e_entry, 0, header.e_phnum, NULL};
    for (int index = 0; index < header.e_phnum; index++) {
        if (pread(file, &segment, sizeof segment, header.e_phoff + index * sizeof segment) != sizeof segment)
            err(1, "cannot read %s", path);
        char *start = base + segment.p_vaddr, *end = start + segment.p_filesz;
        if (segment.p_type == PT_INTERP) image.interpreter = start;
        if (segment.p_type != PT_LOAD) continue;
        uintptr_t page_offset = segment.p_vaddr % page_size;
        int protection = PROT_READ | (segment.p_flags & PF_W ? PROT_WRITE : 0) | (segment.p_flags & PF_X ? PROT_EXEC : 0);
        if (mmap(start - page_offset, page_offset + segment.p_filesz, protection, MAP_PRIVATE | MAP_FIXED, file,
                 segment.p_offset - page_offset) == MAP_FAILED)
            err(1, "cannot map %s", path);
        if (segment.p_flags & PF_W) memset(end, 0, -(uintptr_t)end % page_size);
        if (header.e_phoff - segment.p_offset < segment.p_filesz)
            image.headers = (uintptr_t)start + header.e_phoff - segment.p_offset;
    }
    if (!image.headers) errx(1, "no PT_LOAD of %s contains its program headers", path);
    close(file);
    return image;
}

int main(int argument_count, char **arguments, char **environment) {
    struct image program = map_image(getenv("PROGRAM")), loader = map_image(program.interpreter);
    while (*environment++) {}
    for (Elf64_auxv_t *entry = (void *)environment; entry->a_type != AT_NULL; entry++) {
        if (entry->a_type == AT_PHDR) entry->a_un.a_val = program.headers;
        if (entry->a_type == AT_PHNUM) entry->a_un.a_val = program.header_count;
        if (entry->a_type == AT_ENTRY) entry->a_un.a_val = program.entry;
        if (entry->a_type == AT_BASE) entry->a_un.a_val = loader.base;
    }
#ifdef __x86_64__
    __asm__ volatile("mov %0, %%rsp; jmp *%1" : : "r"(arguments - 1), "r"(loader.entry) : "memory");
#else
    __asm__ volatile("mov sp, %0; br %1" : : "r"(arguments - 1), "r"(loader.entry) : "memory");
#endif
}
