# A resolver that runs at each restore is told the processor's capabilities, as ld.so tells them.
EXPECT=hit

build() { cc -o prog main.c -Wl,-z,now; }
