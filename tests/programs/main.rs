//! Starts of programs, with the stock loader as the oracle.

mod bad_input;
mod bindings;
mod cache_changes;
mod commands;
mod conformance;
mod dlopen;
mod enable;
mod faults;
mod file_systems;
mod fuzz;
mod generated;
mod graph;
mod launcher;
mod library_cache;
mod observers;
mod real_work;
mod restrictions;
mod roots;
mod shortcuts;
mod support;
mod trust;
