// RUN: fp8-opt %s --keep-subnormals | filecheck %s

// CHECK-LABEL: @old_x86
// CHECK: "stmxcsr ($0)"
// CHECK: %[[CALLERS:.*]] = llvm.load
// CHECK: llvm.mlir.constant(-32833 : i32)
// CHECK: "ldmxcsr ($0)"
// CHECK: llvm.select
// CHECK: llvm.store %[[CALLERS]]
// CHECK-NEXT: "ldmxcsr ($0)"
// CHECK-NEXT: llvm.return
hal.executable private @old_x86 {
  hal.executable.variant @code target(<"llvm-cpu", "embedded-elf", {cpu_features = "+sse4.2", target_triple = "x86_64-unknown-unknown-eabi-elf"}>) {
    hal.executable.export @round ordinal(0) layout(#hal.pipeline.layout<bindings = []>)
    builtin.module {
      llvm.func @round(%x: f32) -> f16 {
        %y = llvm.fptrunc %x : f32 to f16
        llvm.return %y : f16
      }
    }
  }
}

// CHECK-LABEL: @arm
// CHECK: %[[CALLERS:.*]] = llvm.inline_asm {{.*}}"mrs $0, fpcr"
// CHECK: "msr fpcr, $0"
// CHECK-NEXT: llvm.fptrunc
// CHECK-NEXT: "msr fpcr, $0", "r,~{memory}" %[[CALLERS]]
hal.executable private @arm {
  hal.executable.variant @code target(<"llvm-cpu", "embedded-elf", {cpu_features = "+neon", target_triple = "aarch64-unknown-unknown-eabi-elf"}>) {
    hal.executable.export @round ordinal(0) layout(#hal.pipeline.layout<bindings = []>)
    builtin.module {
      llvm.func @round(%x: f32) -> f16 {
        %y = llvm.fptrunc %x : f32 to f16
        llvm.return %y : f16
      }
    }
  }
}
