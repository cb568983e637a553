/* The DSP's loader wants each section on a page of its own. Locals get the margins that masked loads read. */
SECTIONS {
  . = 0;
  .text : ALIGN(4096) { *(.text .text.*) }
  .rela.plt : ALIGN(4096) { *(.rela.plt) }
  .rela.dyn : ALIGN(4096) { *(.rela.dyn) }
  .plt : ALIGN(4096) { *(.plt) }
  .rodata : ALIGN(4096) { *(.rodata .rodata.*) }
  .data : ALIGN(4096) { *(.data .data.*) }
  .bss : ALIGN(4096) { . += 512; *(.bss .bss.*) . += 512; }
  .hash : ALIGN(4096) { *(.hash) }
  .dynamic : ALIGN(4096) { *(.dynamic) }
  .got : ALIGN(4096) { *(.got) }
  .got.plt : ALIGN(4096) { *(.got.plt) }
  .dynsym : ALIGN(4096) { *(.dynsym) }
  .dynstr : ALIGN(4096) { *(.dynstr) }
  /DISCARD/ : { *(.note .note.* .gnu.hash .comment) }
}
