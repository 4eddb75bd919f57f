//! `forelink kmod` on Debian's kernels and their modules.

mod aarch64;
mod bad_input;
mod compatibility;
mod files;
mod guests;
mod recipes;
mod support;
mod trees;
