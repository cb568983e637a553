// Compiles a program, binds host memory without a copy, and replays it with two values of its variable.
//
//   cargo build --release -p uopc-capi
//   cc capi/examples/scale.c -Icapi/include target/release/libuopc.a -lm -ldl -lpthread -o scale && ./scale

#include <stdio.h>
#include <stdlib.h>

#include "uopc.h"

static const char *SOURCE =
    "var n in 0..=4\n"
    "input x: f32[4]\n"
    "weight factor: f32[1]\n"
    "output y: f32[4]\n"
    "kernel scale(y: f32[4], x: f32[4], factor: f32[1]) {\n"
    "  for i in n { y[i] = x[i] * factor[0] }\n"
    "}\n"
    "scale(y, x, factor)\n";

static void check(UopcStatus status) {
  if (status != UOPC_STATUS_OK) {
    fprintf(stderr, "error: %s\n", uopc_last_error());
    exit(1);
  }
}

int main(void) {
  UopcDevice *device;
  UopcProgram *program;
  UopcInstance *instance;
  check(uopc_device_open("cpu", &device));
  check(uopc_compile(device, SOURCE, NULL, &program));
  check(uopc_instance_new(program, &instance));

  float x[4] = {1, 2, 3, 4}, y[4] = {0}, factor = 10;
  check(uopc_write(instance, "factor", &factor, sizeof factor));
  check(uopc_bind_host(instance, "x", x, sizeof x));
  check(uopc_bind_host(instance, "y", y, sizeof y));
  for (int n = 2; n <= 4; n += 2) {
    check(uopc_set_var(instance, "n", n));
    check(uopc_submit(instance));
    check(uopc_wait(instance));
    for (int i = 0; i < n; i++) printf("%g%c", y[i], i + 1 < n ? ' ' : '\n');
  }

  uopc_instance_free(instance);
  uopc_program_free(program);
  uopc_device_free(device);
  return 0;
}
