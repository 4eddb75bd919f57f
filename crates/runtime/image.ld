/* The runtime is one read-only, executable segment without relocations, so that it runs wherever
   it is mapped. Only ld.so needs the second one, when it loads the runtime as an auditor. */
PHDRS {
    code PT_LOAD FILEHDR PHDRS FLAGS(5);
    data PT_LOAD FLAGS(6);
    dynamic PT_DYNAMIC FLAGS(6);
    stack PT_GNU_STACK FLAGS(6);
    property 0x6474e553 FLAGS(4);
}

SECTIONS {
    . = SIZEOF_HEADERS;
    .note.gnu.property : { *(.note.gnu.property) } :code :property
    .gnu.hash : { *(.gnu.hash) } :code
    .dynsym : { *(.dynsym) } :code
    .dynstr : { *(.dynstr) } :code
    .rela.dyn : { *(.rela.*) } :code
    /* What a warm start from a snapshot never runs is kept apart, so that it maps fewer pages. */
    .text.rare : { *(.text.*replay* .text.*hooks* .text.*5relro* .text.*link_map* .text.*bindings* .text.*auditor* .text.*run_handler*
                     .text.*5scope* .text.*call_log* .text.*activity* .text.*launch* .text.*check8prefetch* .text.unlikely.*) } :code
    .rodata : { *(.rodata .rodata.*) } :code
    .text : {
        /* All that an unprepared program runs, so that one fault maps it with the settings. */
        *(.text)
        *(.text.*enter_from_kernel* .text.*from_environment* .text.*stat_path* .text.*stat_file* .text.*Mode5parse*
          .text.*Audit11is_variable* .text.*find_entries* .text.*ProgramDirectory4open* .text.*get_entry_path*
          .text.*as_c_str* .text.*Stack9auxiliary* .text.*Settings4path* .text.*from_bytes_with_nul* .text.*xxh3*)
        *(.text.*)
        /* The last word tells forelink where to call. */
        . = ALIGN(4);
        LONG(forelink_launch)
    } :code

    /* The spare page, of any size. Once the runtime has taken over, nothing reads what is there. */
    HIDDEN(forelink_spare = ALIGN(CONSTANT(MAXPAGESIZE)));
    . = forelink_spare + (. & (CONSTANT(MAXPAGESIZE) - 1));
    .dynamic : { *(.dynamic) } :data :dynamic
    .data : { *(.data .data.* .got .got.* .bss .bss.*) } :data

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .note.* .comment .debug_* .gcc_except_table*) }
}
