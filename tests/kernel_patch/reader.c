/*
 * Reads the host tool's tables with the kernel's own code.
 *
 *   reader EXPORTER EXPORT_NAMES EXPORT_TABLE [IMPORT_NAMES IMPORT_TABLE]
 *
 * Fails unless the export table is accepted and exact, and damaged copies of it are either refused
 * or exact too. Prints how many imports are bound directly to EXPORTER.
 */
#include <assert.h>

#include "kernel/module/symhash.c"

static struct load_info read_section(const char *path)
{
	struct load_info info = { 0 };
	FILE *file = fopen(path, "r");

	assert(file && !fseek(file, 0, SEEK_END));
	info.size = ftell(file);
	info.section = malloc(info.size);
	rewind(file);
	assert(fread(info.section, 1, info.size, file) == info.size);
	return info;
}

static struct kernel_symbol *read_names(const char *path, unsigned int *count)
{
	struct kernel_symbol *syms = calloc(1 << 17, sizeof(*syms));
	FILE *file = fopen(path, "r");
	char *name;

	for (*count = 0; fscanf(file, "%ms", &name) == 1; ++*count)
		syms[*count].name = name;
	return syms;
}

static const struct kernel_symbol *find(const char *name, bool gplok)
{
	struct find_symbol_arg fsa = { .name = name, .gplok = gplok };

	return symhash_find_symbol(&fsa) ? fsa.sym : NULL;
}

static bool load(struct module *mod, const struct load_info *info)
{
	char absent[600];

	symhash_remove_module(mod);
	if (symhash_add_module(mod, info))
		return false;
	for (unsigned int i = 0; i < mod->num_syms + mod->num_gpl_syms; i++) {
		const struct kernel_symbol *sym = &mod->syms[i];

		assert(find(sym->name, true) == sym);
		assert(find(sym->name, false) == (mod->flagstab[i] ? NULL : sym));
		snprintf(absent, sizeof(absent), "%s!", sym->name);
		assert(!find(absent, true));
	}
	return true;
}

static void damage(struct module *mod, const struct load_info *info, unsigned int rounds)
{
	u32 *words = info->section;

	while (rounds--) {
		/* Half of the changes go to the header. */
		u32 *word = &words[rand() % (rand() % 2 ? 5 : info->size / 4)], saved = *word;

		*word = rand() % 2 ? saved ^ 1U << rand() % 32 : (u32)rand() % 40 - 2;
		load(mod, info);
		*word = saved;
	}
}

static unsigned int count_bound(const char *names, const char *table)
{
	struct load_info info = read_section(table);
	unsigned int count, bound = 0;
	struct kernel_symbol *syms = read_names(names, &count);

	assert(!symhash_read_imports(&info) && info.num_imports == count);
	for (unsigned int i = 0; i < count; i++) {
		struct find_symbol_arg fsa = { syms[i].name, true, &info.imports[i] };

		assert(fsa.import->hash == name_hash(&fsa, info.import_method));
		bound += find_directly(&fsa);
	}
	return bound;
}

int main(int argc, char **argv)
{
	struct load_info info = read_section(argv[3]);
	struct module mod = { .name = argv[1] };
	unsigned int count;

	mod.syms = read_names(argv[2], &count);
	/* The second half of the exports is GPL-only. */
	u8 *flags = calloc(count + 1, 1);

	memset(flags + count / 2, KSYM_FLAG_GPL_ONLY, count - count / 2);
	mod.flagstab = flags;
#ifdef HAS_FLAGS_TABLE
	mod.num_syms = count;
#else
	mod.num_syms = count / 2;
#endif
	mod.gpl_syms = mod.syms + mod.num_syms;
	mod.num_gpl_syms = count - mod.num_syms;

	damage(&mod, &info, count < 1000 ? 200 : 0);
	assert(load(&mod, &info));
	if (argc > 4)
		printf("%u", count_bound(argv[4], argv[5]));
}
