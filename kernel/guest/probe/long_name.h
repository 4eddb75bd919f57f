/* SPDX-License-Identifier: MIT OR Apache-2.0 */
int export_whose_name_is_longer_than_an_entry_of_the_basic_version_table(void);
