# A static program, which relocates itself and has no loader, runs untouched.
EXPECT=declined
REASON='statically linked'

build() { cc -static-pie -fPIE -o prog main.c; }

run() { $LAUNCH ./prog one two; }
