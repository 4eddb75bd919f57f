// SPDX-License-Identifier: MIT OR Apache-2.0
/* Exports a name that only the extended version table can hold, as Rust's names are. */
#include <linux/module.h>
#include "long_name.h"

int export_whose_name_is_longer_than_an_entry_of_the_basic_version_table(void)
{
	return 42;
}
EXPORT_SYMBOL_GPL(export_whose_name_is_longer_than_an_entry_of_the_basic_version_table);

MODULE_DESCRIPTION("Exports a long name");
MODULE_LICENSE("Dual MIT/GPL");
