// Every function of the C API, with its errors. The arguments are a .uop file, its saved executable, its weights, an ONNX
// model, and a file to save to.

#undef NDEBUG
#include <assert.h>
#include <dlpack/dlpack.h>
#include <stdio.h>
#include <string.h>

#include "uopc.h"

#define OK(call) assert((call) == UOPC_STATUS_OK || !fprintf(stderr, "%s\n", uopc_last_error()))
#define FAILS(call, status, cause) assert((call) == UOPC_STATUS_##status && strstr(uopc_last_error(), cause))

static int deleted;

static void count_deletion(DLManagedTensor *tensor) {
  (void)tensor;
  deleted++;
}

#ifndef DLPACK_MAJOR_VERSION
// As in DLPack 1, for a system whose header is older.
typedef struct DLManagedTensorVersioned {
  struct {
    uint32_t major, minor;
  } version;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *);
  uint64_t flags;
  DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

static void refuses_wrong_arguments(UopcDevice *device) {
  UopcDevice *other;
  UopcProgram *program;
  UopcOptions *options;
  FAILS(uopc_device_open("abacus", &other), DEVICE, "unknown device");
  assert(other == NULL);
  FAILS(uopc_device_open(NULL, &other), INVALID, "`name` is null");
  FAILS(uopc_device_open("\xff", &other), INVALID, "not UTF-8");
  FAILS(uopc_device_open("cpu", NULL), INVALID, "`result` is null");
  FAILS(uopc_compile(device, "input x: f33[1]", NULL, &program), PARSE, "source:1:");
  FAILS(uopc_compile_file(device, "absent.uop", NULL, &program), IO, "absent.uop");
  FAILS(uopc_run(NULL), INVALID, "`instance` is null");
  OK(uopc_options_new(&options));
  FAILS(uopc_options_set(options, "speed", 1), INVALID, "no option");
  uopc_options_free(options);
  uopc_instance_free(NULL);
}

static void describes_buffers(UopcProgram *program) {
  UopcBufferInfo info;
  assert(uopc_program_buffer_count(program) == 3);
  OK(uopc_program_buffer(program, 0, &info));
  assert(!strcmp(info.name, "x") && !strcmp(info.role, "input") && !strcmp(info.dtype, "f32"));
  assert(info.rank == 2 && info.shape[1] == 2 && info.bytes == 16);
  FAILS(uopc_program_buffer(program, 3, &info), INVALID, "no buffer 3");
}

// Takes the program, whose instances must outlive it.
static void replays(UopcProgram *program, const char *weights) {
  UopcInstance *first, *second;
  OK(uopc_instance_new(program, &first));
  uopc_program_free(program);
  OK(uopc_load_tensors(first, weights));
  OK(uopc_instance_share_weights(first, &second));
  uopc_instance_free(first);

  float x[5] = {0, 1, 2, 3, 4}, y[4];
  FAILS(uopc_run(second), BINDING, "\"x\"");
  FAILS(uopc_set_var(second, "n", 5), BINDING, "outside its range");
  FAILS(uopc_bind_host(second, "x", x, sizeof x), BINDING, "has 16 bytes, but 20 were given");
  FAILS(uopc_bind_host(second, "x", (char *)x + 1, 16), BINDING, "multiple of 4");
  FAILS(uopc_bind_device(second, "x", 1, 16), UNSUPPORTED, "device memory");
  FAILS(uopc_write(second, "x", NULL, 16), INVALID, "`data` is null");
  FAILS(uopc_read(second, "y", y, 4), BINDING, "has 16 bytes");

  int64_t shape[2] = {2, 2}, strides[2] = {1, 2};
  DLManagedTensor tensor = {{x, {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape, strides, sizeof *x}, NULL, count_deletion};
  deleted = 0;
  FAILS(uopc_bind_dlpack(second, "x", &tensor), BINDING, "it holds f32");
  tensor.dl_tensor.dtype.code = kDLFloat;
  FAILS(uopc_bind_dlpack(second, "x", &tensor), BINDING, "not contiguous");
  tensor.dl_tensor.strides = NULL;
  OK(uopc_bind_dlpack(second, "x", &tensor));
  assert(deleted == 2);

  DLManagedTensorVersioned read_only = {{2, 0}, NULL, NULL, 1, tensor.dl_tensor};
  FAILS(uopc_bind_dlpack_versioned(second, "x", &read_only), UNSUPPORTED, "DLPack 2");
  read_only.version.major = 1;
  FAILS(uopc_bind_dlpack_versioned(second, "y", &read_only), BINDING, "read-only");
  OK(uopc_bind_dlpack_versioned(second, "x", &read_only));
  DLManagedTensorVersioned copied = {{1, 0}, NULL, NULL, 2, tensor.dl_tensor};
  FAILS(uopc_bind_dlpack_versioned(second, "y", &copied), BINDING, "is a copy");
  OK(uopc_bind_dlpack_versioned(second, "x", &copied));

  x[4] = 7;
  OK(uopc_set_var(second, "n", 4));
  OK(uopc_run(second));
  OK(uopc_read(second, "y", y, sizeof y));
  assert(y[0] == 3 && y[3] == 21);
  uopc_instance_free(second);
  assert(deleted == 3);
}

static void reads_and_writes_parts(const UopcProgram *program, const char *weights) {
  UopcVarInfo var;
  assert(uopc_program_var_count(program) == 1);
  OK(uopc_program_var(program, 0, &var));
  assert(!strcmp(var.name, "n") && var.min == 0 && var.max == 4);
  FAILS(uopc_program_var(program, 1, &var), INVALID, "no variable 1");

  UopcInstance *instance;
  float x[4] = {1, 2, 3, 4}, part[2] = {20, 30};
  OK(uopc_instance_new(program, &instance));
  OK(uopc_load_tensors(instance, weights));
  FAILS(uopc_write_part(instance, "x", 0, part, 4), BINDING, "has not been given");
  OK(uopc_write(instance, "x", x, sizeof x));
  OK(uopc_write_part(instance, "x", 4, part, sizeof part));
  FAILS(uopc_write_part(instance, "x", 12, part, sizeof part), BINDING, "outside");
  FAILS(uopc_write_part(instance, "x", 2, part, 4), INVALID, "no whole elements");
  FAILS(uopc_write_part(instance, "factor", 0, part, 4), INVALID, "written whole");
  FAILS(uopc_set_stream(instance, NULL), UNSUPPORTED, "only cuda");
  OK(uopc_set_var(instance, "n", 4));
  OK(uopc_submit(instance));
  OK(uopc_read_part(instance, "y", 8, part, sizeof part));
  assert(part[0] == 90 && part[1] == 12);
  uopc_instance_free(instance);
}

static void times_out(const UopcDevice *device) {
  UopcProgram *program;
  UopcInstance *instance;
  OK(uopc_compile(device,
                  "output y: f64[1]\n"
                  "kernel spin(y: f64[1]) { i = range(2000000); y[0] = reduce<max>(sin(cast<f64>(i)), i) }\nspin(y)",
                  NULL, &program));
  OK(uopc_instance_new(program, &instance));
  OK(uopc_set_timeout(instance, 0));
  // Of several replays, one at least is still under way.
  for (int replay = 0; replay < 4; replay++) OK(uopc_submit(instance));
  assert(uopc_wait(instance) == UOPC_STATUS_TIMEOUT);
  OK(uopc_set_timeout(instance, 600000));
  OK(uopc_wait(instance));
  uopc_instance_free(instance);
  uopc_program_free(program);
}

// The model is `all = concat(past, new)`.
static void runs_a_model(const UopcDevice *device, const char *path) {
  UopcModel *model;
  UopcPortInfo port;
  UopcTensor all;
  FAILS(uopc_model_open(device, "missing.onnx", NULL, &model), IO, "missing.onnx");
  OK(uopc_model_open(device, path, NULL, &model));
  assert(uopc_model_port_count(model) == 3);
  OK(uopc_model_port(model, 0, &port));
  assert(!strcmp(port.name, "past") && !strcmp(port.dtype, "f32") && port.rank == 1 && port.shape[0] == -1);
  FAILS(uopc_model_run(model), BINDING, "is missing");
  uint64_t none = 0, one = 1;
  FAILS(uopc_model_set_input(model, "old", "f32", &none, 1, NULL, 0), BINDING, "no input");
  OK(uopc_model_set_input(model, "past", "f32", &none, 1, NULL, 0));
  for (float step = 1; step <= 5; step++) {
    OK(uopc_model_set_input(model, "new", "f32", &one, 1, &step, sizeof step));
    OK(uopc_model_run(model));
    OK(uopc_model_feed(model, "all", "past"));
  }
  OK(uopc_model_output(model, "all", &all));
  float expected[5] = {1, 2, 3, 4, 5};
  assert(all.rank == 1 && all.shape[0] == 5 && all.bytes == sizeof expected && !memcmp(all.data, expected, all.bytes));
  uopc_model_free(model);
}

int main(int count, char **paths) {
  assert(count == 6 && *uopc_version() && !*uopc_last_error());
  UopcDevice *device;
  UopcOptions *options;
  UopcProgram *compiled, *loaded;
  OK(uopc_device_open("cpu", &device));
  refuses_wrong_arguments(device);
  OK(uopc_options_new(&options));
  OK(uopc_options_set(options, "threads", 1));
  OK(uopc_compile_file(device, paths[1], options, &compiled));
  FAILS(uopc_load_trusted(device, paths[1], options, &loaded), PARSE, "not a saved executable");
  OK(uopc_load_trusted(device, paths[2], options, &loaded));
  UopcProgram *saved;
  OK(uopc_program_save(compiled, paths[5]));
  OK(uopc_load_trusted(device, paths[5], options, &saved));
  reads_and_writes_parts(saved, paths[3]);
  uopc_program_free(saved);
  times_out(device);
  runs_a_model(device, paths[4]);
  uopc_options_free(options);
  uopc_device_free(device);
  describes_buffers(compiled);
  describes_buffers(loaded);
  replays(compiled, paths[3]);
  replays(loaded, paths[3]);
  puts("the C API works");
  return 0;
}
