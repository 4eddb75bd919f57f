// SPDX-License-Identifier: MIT OR Apache-2.0
/* Reports what the patches must leave as it was and no file in /proc or /sys shows. */
#define pr_fmt(fmt) "probe: " fmt

#include <linux/jhash.h>
#include <linux/kallsyms.h>
#include <linux/kobject.h>
#include <linux/module.h>
#include <linux/percpu.h>
#include <asm/orc_types.h>
#include "long_name.h"

/* A scan of a large module's symbols is slow without the patches, so most bytes are skipped. */
#define SAMPLES 400
#define TRAMPOLINE "__SCT__tp_func_"

extern int no_such_symbol __weak;
extern struct kobject *kernel_kobj __weak;

static u32 name_digest(const struct module_memory *memory)
{
	unsigned int offset, step = memory->size / SAMPLES | 1;
	char name[KSYM_SYMBOL_LEN];
	u32 digest = 0;

	for (offset = 0; offset < memory->size; offset += step) {
		sprint_symbol(name, (unsigned long)memory->base + offset);
		/* kmod optimize leaves one name for all of the tracepoints' trampolines. */
		if (str_has_prefix(name, TRAMPOLINE))
			strscpy(name, TRAMPOLINE);
		if (strncmp(name, "0x", 2))
			digest = jhash(name, strlen(name), digest + offset);
	}
	return digest;
}

static void report_unwind_table(struct module *mod)
{
	unsigned long previous = 0;
	unsigned int i, misplaced = 0;
	u32 digest = 0;

	for (i = 0; i < mod->arch.num_orcs; i++) {
		const struct orc_entry *entry = &mod->arch.orc_unwind[i];
		unsigned long ip = (unsigned long)offset_to_ptr(&mod->arch.orc_unwind_ip[i]);
		unsigned long rank = ip << 1 | (entry->type != ORC_TYPE_UNDEFINED);

		misplaced += rank < previous;
		previous = rank;
		/* A sum, over offsets in the page, is the same wherever the module was put. */
		digest += jhash(entry, sizeof(*entry), offset_in_page(ip));
	}
	pr_info("%s unwind %u %08x, %u misplaced\n", mod->name, i, digest, misplaced);
}

static int module_coming(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *mod = data;

	if (state == MODULE_STATE_COMING) {
		pr_info("%s names %08x %08x\n", mod->name, name_digest(&mod->mem[MOD_TEXT]),
			name_digest(&mod->mem[MOD_INIT_TEXT]));
		report_unwind_table(mod);
	}
	return NOTIFY_OK;
}

static struct notifier_block notifier = { .notifier_call = module_coming };

static int __init probe_init(void)
{
	void *found = symbol_get(kobject_uevent);

	pr_info("symbol_get %ps %d\n", found, !!symbol_get(no_such_symbol));
	if (found)
		symbol_put(kobject_uevent);
	pr_info("weak %ps %d\n", &kernel_kobj, !!&no_such_symbol);
	pr_info("per-cpu %s\n", current->comm);
#ifdef CONFIG_EXTENDED_MODVERSIONS
	pr_info("long name %d\n",
		export_whose_name_is_longer_than_an_entry_of_the_basic_version_table());
#endif
	return register_module_notifier(&notifier);
}
module_init(probe_init);

static void __exit probe_exit(void)
{
	unregister_module_notifier(&notifier);
}
module_exit(probe_exit);

MODULE_DESCRIPTION("Reports on the module loader");
MODULE_LICENSE("Dual MIT/GPL");
