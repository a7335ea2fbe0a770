// A stand-in for libcuda.so.1 and libnvrtc.so.12 with four GPUs, which is enough to start a rank and no more.
//
// -DSTUB               behave as a toolkit's stub
// CUDA_VISIBLE_DEVICES a list of the GPUs' numbers or UUIDs
// STAND_IN_INIT        cuInit's status
// STAND_IN_FULL        1 for GPUs with no free memory
// STAND_IN_NVRTC       the status of every compilation
// STAND_IN_DEAD        the number of a GPU that makes no context
// STAND_IN_HUNG        the number of a GPU whose context never comes
// STAND_IN_CAPABILITY  as in 90, which is the default
// STAND_IN_COHERENT    1 for GPUs like a GH200's
// STAND_IN_COMPILING   the seconds that compiling the first kernel takes
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { STUB_LIBRARY = 34, NO_DEVICE = 100, ECC_UNCORRECTABLE = 214, NOT_FOUND = 500 };

static int number_in(const char *variable, int otherwise) {
  return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3"; }

// The characters of an entry in that list, with its comma. A UUID repeats its GPU's number.
static int stride(void) { return *visible() == 'G' ? 41 : 2; }

static int gpu_at(int ordinal) { return visible()[stride() * (ordinal + 1) - 2] - '0'; }

#ifdef STUB
int cuInit(void) { return STUB_LIBRARY; }
#else
int cuInit(void) { return *visible() ? number_in("STAND_IN_INIT", 0) : NO_DEVICE; }
#endif

int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuGetErrorString(int status, const char **text) { return *text = "the stand-in's error", 0; }
int cuDeviceGetCount(int *count) { return *count = (strlen(visible()) + 1) / stride(), 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Stand-in GPU"), 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 0x11 * gpu_at(device), 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = 1ul << 36, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = 0, number_in("STAND_IN_FULL", 0) ? 0 : NOT_FOUND; }

// The cases are CUdevice_attribute's numbers.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
  case 13: return *value = 1980000, 0;                      // clock in kHz
  case 16: return *value = 132, 0;                          // SMs
  case 33: return *value = 0x10 * (1 + gpu_at(device)), 0;  // PCI bus
  case 75: return *value = number_in("STAND_IN_CAPABILITY", 90) / 10, 0;
  case 76: return *value = number_in("STAND_IN_CAPABILITY", 90) % 10, 0;
  case 100: return *value = number_in("STAND_IN_COHERENT", 0), 0;
  default: return *value = 0, 0;
  }
}

// Appends a line to `contexts` in the working folder, with all that MPI would see if it started now.
int cuDevicePrimaryCtxRetain(void **context, int device) {
  const int gpu = gpu_at(device);
  if (gpu == number_in("STAND_IN_DEAD", -1)) return ECC_UNCORRECTABLE;
  while (gpu == number_in("STAND_IN_HUNG", -1)) pause();
  int started = 0;
  ((int (*)(int *))dlsym(RTLD_DEFAULT, "MPI_Initialized"))(&started);
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  FILE *log = fopen("contexts", "a");
  fprintf(log, "%s gpu=%d ordinal=%d nic=%s connections=%s cpus=%d\n", started ? "late" : "early", gpu, device,
          getenv("UCX_NET_DEVICES") ?: "", getenv("CUDA_DEVICE_MAX_CONNECTIONS") ?: "", CPU_COUNT(&cpus));
  return fclose(log);
}

#define SUCCEEDS(function) \
  int function(void) { return 0; }
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetStreamPriorityRange)
SUCCEEDS(cuStreamCreateWithPriority)
SUCCEEDS(cuMemAlloc_v2)
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(nvrtcCreateProgram)
SUCCEEDS(nvrtcGetProgramLogSize)
SUCCEEDS(nvrtcGetProgramLog)
SUCCEEDS(nvrtcDestroyProgram)

int nvrtcCompileProgram(void) {
  static int calls;
  if (calls++ == 0) sleep(number_in("STAND_IN_COMPILING", 0));
  return number_in("STAND_IN_NVRTC", 0);
}

int nvrtcVersion(int *major, int *minor) { return *major = 12, *minor = 99, 0; }
int nvrtcGetCUBINSize(void *program, size_t *bytes) { return *bytes = 1, 0; }
int nvrtcGetCUBIN(void *program, char *cubin) { return *cubin = 0, 0; }
