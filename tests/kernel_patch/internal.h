/* Stands in for the kernel's headers, so that the series' symhash.c runs as a program. */
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef int32_t s32;
typedef uint32_t u32;
typedef uint64_t u64;

#define __init
#define __ro_after_init
#define likely(x) (x)
#define IS_ENABLED(option) true
#define ARRAY_SIZE(array) (sizeof(array) / sizeof(*(array)))
#define GOLDEN_RATIO_64 0x61C8864680B583EBull
#define reciprocal_scale(value, range) ((u32)((u64)(u32)(value) * (range) >> 32))
#define is_power_of_2(n) ((n) && !((n) & ((n) - 1)))
#define size_add(a, b) ((a) + (b))
#define struct_size(p, member, n) (sizeof(*(p)) + sizeof(*(p)->member) * (size_t)(n))
#define IS_ERR(p) false
#define IS_ERR_OR_NULL(p) (!(p))
#define PTR_ERR(p) 0
#define PTR_ERR_OR_ZERO(p) 0
#define kvzalloc(size, flags) calloc(1, size)
#define kvfree free
#define kvfree_rcu(p, member) free(p)
#define lockdep_assert_held(lock)
#define pr_warn(...)
#define pure_initcall(function)
#define modversion_ext_index_names(info) 0
#define symversion(crcs, index) NULL
#define module_prelink_malformed(info, name) (-ENOEXEC)

/* One module is loaded at a time, so a list is a pointer. */
struct list_head { int unused; };
struct hlist_node { int unused; };
struct rcu_head { int unused; };
static struct exporter *loaded;
#define LIST_HEAD(name) int name
#define DEFINE_HASHTABLE(name, bits) int name
#define list_add_rcu(entry, list) (loaded = exp)
#define list_del_rcu(entry) (loaded = NULL)
#define hash_add(...)
#define hash_del(...)
#define list_for_each_entry(p, ...) for (p = loaded; p; p = NULL)
#define list_for_each_entry_rcu list_for_each_entry
#define hash_for_each_possible(table, p, ...) list_for_each_entry(p)

enum { MODULE_STATE_LIVE, MODULE_STATE_UNFORMED };
enum mod_license { NOT_GPL_ONLY, GPL_ONLY };
struct kernel_symbol { const char *name; };
#define kernel_symbol_name(sym) ((sym)->name)

enum { KSYM_FLAG_GPL_ONLY = 1 };

struct module {
	const char *name;
	int state;
	const struct kernel_symbol *syms, *gpl_syms;
	const s32 *crcs, *gpl_crcs;
	const u8 *flagstab;
	unsigned int num_syms, num_gpl_syms;
};

struct symsearch {
	const struct kernel_symbol *start, *stop;
	const s32 *crcs;
#ifdef HAS_FLAGS_TABLE
	const u8 *flagstab;
#else
	enum mod_license license;
#endif
};

struct symhash_import { u64 hash; u32 exporter; u16 export, version; };

struct load_info {
	void *section;
	size_t size;
	const struct symhash_import *imports;
	unsigned int num_imports, import_method;
};
#define module_prelink_section(info, name, least, size_p) (*(size_p) = (info)->size, (info)->section)

struct find_symbol_arg {
	const char *name;
	bool gplok;
	const struct symhash_import *import;
	u64 hash;
	u32 hash_method;
	struct module *owner;
	const s32 *crc;
	const struct kernel_symbol *sym;
	enum mod_license license;
};

/* vmlinux exports nothing, and there is no binary search to fall back on. */
#define __start___ksymtab NULL
#define __stop___ksymtab NULL
#define __start___ksymtab_gpl NULL
#define __stop___ksymtab_gpl NULL
#define __start___kcrctab NULL
#define __start___kflagstab NULL
#define __start___kcrctab_gpl NULL
#define find_exported_symbol_in_section(...) false
static const char __start___ksymhash[32] __attribute__((aligned(4)));
#define __stop___ksymhash (__start___ksymhash + 32)

static u64 fnv1a_hash(const char *name)
{
	u64 hash = 14695981039346656037ULL;

	while (*name)
		hash = (hash ^ (u8)*name++) * 1099511628211ULL;
	return hash;
}
