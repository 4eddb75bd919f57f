/* A compiler back end on the whole of LLVM: optimizes a module and writes its object code. */
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
int main(int argc, char **argv) {
    LLVMMemoryBufferRef text; LLVMModuleRef module; LLVMTargetRef target; char *error;
    LLVMInitializeAllTargetInfos(); LLVMInitializeAllTargets();
    LLVMInitializeAllTargetMCs(); LLVMInitializeAllAsmPrinters();
    if (LLVMCreateMemoryBufferWithContentsOfFile(argv[1], &text, &error)
        || LLVMParseIRInContext(LLVMContextCreate(), text, &module, &error)
        || LLVMGetTargetFromTriple(LLVMGetTarget(module), &target, &error)) return 1;
    LLVMTargetMachineRef machine = LLVMCreateTargetMachine(target, LLVMGetTarget(module), "", "",
        LLVMCodeGenLevelDefault, LLVMRelocPIC, LLVMCodeModelDefault);
    return LLVMRunPasses(module, "default<O2>", machine, LLVMCreatePassBuilderOptions())
        || LLVMTargetMachineEmitToFile(machine, module, "/dev/null", LLVMObjectFile, &error);
}
