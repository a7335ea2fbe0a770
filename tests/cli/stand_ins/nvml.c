// A stand-in for libnvidia-ml.so.1, for the four GPUs of driver.c. They are healthy unless STAND_IN_STATE says otherwise.
//
// STAND_IN_STATE has words such as `1.remap_failed=1`, for GPU 1, or `*.vbios=2` for all. A value `5>9` is 5 at the first
// reading and 9 from then on. A negative value is an NVML status, such as -3 for "not supported", and -1000 hangs.
// A counter of links changes on link 3 only.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, VERSION_MISMATCH = 25 };
enum { GPUS = 4, NVLINKS = 18, C2C_LINKS = 10, BAD_LINK = 3, HANGS = -1000, MIB = 1 << 20 };

// A handle is the GPU's number plus one.
typedef intptr_t Gpu;

static int was_read_before(const char *word) {
  static char read[256][40];
  int at = 0;
  while (*read[at] && strcmp(read[at], word)) ++at;
  return *read[at] ? 1 : (strcpy(read[at], word), 0);
}

static long state(Gpu gpu, const char *key, long healthy) {
  char own[40], all[40], *rest;
  snprintf(own, sizeof own, "%d.%s=", (int)gpu - 1, key);
  snprintf(all, sizeof all, "*.%s=", key);
  const char *words = getenv("STAND_IN_STATE") ?: "", *found = strstr(words, own) ?: strstr(words, all);
  if (!found) return healthy;
  long value = strtol(found + strlen(own), &rest, 10);
  if (*rest == '>' && was_read_before(own)) value = strtol(rest + 1, NULL, 10);
  while (value == HANGS) pause();
  return value;
}

#define ANSWER(to, value)                       \
  ({                                            \
    const long answer = (value);                \
    answer < 0 ? -answer : ((to) = answer, 0);  \
  })

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { return snprintf(text, room, "570.1"), 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return ANSWER(*count, state(1, "count", GPUS)); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) { return ANSWER(*gpu, state(index + 1, "handle", index + 1)); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *pci, Gpu *gpu) { return *gpu = pci[5] - '0', 0; }
int nvmlDeviceGetMigMode(Gpu gpu, unsigned *now, unsigned *next) { return *now = *next = state(gpu, "mig", 0), 0; }

// Under MIG, CUDA's UUID is that of an instance.
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu *gpu) {
  *gpu = uuid[4] - '0' + 1;
  return strncmp(uuid, state(*gpu, "mig", 0) ? "MIG-" : "GPU-", 4) ? NOT_FOUND : 0;
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, int is_uncorrected, int counter, uint64_t *count) {
  return ANSWER(*count, state(gpu, is_uncorrected ? "uncorrected" : "corrected", 7));
}

int nvmlDeviceGetComputeMode(Gpu gpu, unsigned *mode) { return *mode = state(gpu, "mode", 0), 0; }
int nvmlDeviceGetEccMode(Gpu gpu, unsigned *now, unsigned *next) { return *now = *next = state(gpu, "ecc", 1), 0; }
int nvmlDeviceGetEnforcedPowerLimit(Gpu gpu, unsigned *milliwatts) { return *milliwatts = 1000 * state(gpu, "watts", 700), 0; }
int nvmlDeviceGetPowerManagementLimit(Gpu gpu, unsigned *milliwatts) { return *milliwatts = 900000, 0; }
int nvmlDeviceGetTemperatureThreshold(Gpu gpu, int kind, unsigned *celsius) { return *celsius = kind == 2 ? 95 : 0, 0; }
int nvmlDeviceGetVbiosVersion(Gpu gpu, char *text, unsigned room) { return sprintf(text, "96.%ld", state(gpu, "vbios", 1)), 0; }
int nvmlDeviceGetGspFirmwareVersion(Gpu gpu, char *text) { return sprintf(text, "570.%ld", state(gpu, "firmware", 1)), 0; }
int nvmlDeviceGetUtilizationRates(Gpu gpu, unsigned *rates) { return rates[0] = rates[1] = state(gpu, "load", 0), 0; }

int nvmlDeviceGetSerial(Gpu gpu, char *text, unsigned room) {
  const long serial = state(gpu, "serial", -NOT_SUPPORTED);
  return serial < 0 ? -serial : (sprintf(text, "%ld", serial), 0);
}

// `reasons` has the bits of nvmlClocksEventReasons.
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu gpu, uint64_t *bits) { return ANSWER(*bits, state(gpu, "reasons", 1)); }
int nvmlDeviceGetClockInfo(Gpu gpu, int kind, unsigned *megahertz) { return ANSWER(*megahertz, state(gpu, "clock", 345)); }

struct Fabric {
  unsigned char cluster[16];
  unsigned status, clique;
  unsigned char state;
};

int nvmlDeviceGetGpuFabricInfo(Gpu gpu, struct Fabric *fabric) {
  fabric->status = state(gpu, "fabric_status", 0);
  return ANSWER(fabric->state, state(gpu, "fabric", 3));
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *is_up) {
  if (link >= state(gpu, "nvlink_count", NVLINKS)) return INVALID_ARGUMENT;
  const long up = state(gpu, "nvlinks", NVLINKS);
  return up < 0 ? -up : ANSWER(*is_up, link == BAD_LINK ? state(gpu, "nvlink_up", link < up) : link < up);
}

// Whether driver.c has logged a context on the GPU, which then shows like any other process's.
static int has_context(Gpu gpu) {
  char log[4096] = "", own[24];
  FILE *file = fopen("contexts", "r");
  if (file) fread(log, 1, sizeof log - 1, file), fclose(file);
  snprintf(own, sizeof own, " gpu=%d ", (int)gpu - 1);
  return strstr(log, own) != NULL;
}

struct Process {
  unsigned id;
  uint64_t bytes;
  unsigned instances[2];
};

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, struct Process *processes) {
  const long mebibytes = state(gpu, "process", 500 * has_context(gpu));
  if (mebibytes < 0) return -mebibytes;
  if (*count == 0) return *count = mebibytes > 0, mebibytes > 0 ? INSUFFICIENT_SIZE : 0;
  return *count = 1, *processes = (struct Process){4242, mebibytes * MIB}, 0;
}

struct Memory {
  unsigned version;
  uint64_t total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, struct Memory *memory) {
  return memory->used = MIB * state(gpu, "used", 1 + 500 * has_context(gpu)), 0;
}

struct Sram {
  unsigned version;
  uint64_t aggregates[3], volatile_parity, volatile_sec_ded, volatile_corrected, by_unit[5];
  unsigned exceeded;
};

int nvmlDeviceGetSramEccErrorStatus(Gpu gpu, struct Sram *sram) {
  if (sram->version != (1 << 24 | sizeof *sram)) return VERSION_MISMATCH;
  sram->volatile_sec_ded = state(gpu, "sram", 0);
  return ANSWER(sram->exceeded, state(gpu, "sram_exceeded", 0));
}

static long field(Gpu gpu, unsigned id, unsigned link) {
  const int is_bad = link == BAD_LINK;
  switch (id) {
  case 82: return state(gpu, "celsius", 45);
  case 94: return state(gpu, "pcie_replays", 12);
  case 142: return state(gpu, "remapped", 0);
  case 143: return state(gpu, "remapped", 0);
  case 144: return state(gpu, "remap_pending", 0);
  case 145: return state(gpu, "remap_failed", 0);
  case 161: return is_bad ? state(gpu, "nvlink_replays", 3) : 3;
  case 162: return is_bad ? state(gpu, "nvlink_recoveries", 1) : 1;
  case 163: return is_bad ? state(gpu, "nvlink_crc", 9) : 9;
  case 165: return 2 * state(gpu, "asleep", 0);
  case 170: return C2C_LINKS;
  case 171: return is_bad ? state(gpu, "c2c_up", 1) : 1;
  case 230: return state(gpu, "recovery", 0);
  case 231: return is_bad ? state(gpu, "c2c_crc", 0) : 0;
  case 232: return is_bad ? state(gpu, "c2c_replays", 0) : 0;
  case 233: return 0;
  default: return -NOT_SUPPORTED;
  }
}

struct Field {
  unsigned id, scope;
  int64_t timestamp, latency;
  unsigned type, status;
  union {
    unsigned narrow;
    uint64_t wide;
  };
};

// The counters of links are 64-bit. The other fields are 32-bit, and leave rubbish in the rest of the union.
int nvmlDeviceGetFieldValues(Gpu gpu, int count, struct Field *fields) {
  for (struct Field *one = fields; one < fields + count; ++one) {
    const long value = field(gpu, one->id, one->scope);
    const int is_wide = (one->id >= 161 && one->id <= 163) || one->id > 230;
    one->wide = -1, one->type = is_wide ? 3 : 1;
    one->status = is_wide ? ANSWER(one->wide, value) : ANSWER(one->narrow, value);
  }
  return 0;
}

struct Events {
  Gpu gpu;
  int was_delivered;
};

struct Event {
  Gpu gpu;
  uint64_t type, data;
};

int nvmlEventSetCreate(struct Events **set) { return *set = calloc(1, sizeof **set), 0; }
int nvmlEventSetFree(struct Events *set) { return free(set), 0; }
int nvmlDeviceRegisterEvents(Gpu gpu, uint64_t types, struct Events *set) { return ANSWER(set->gpu, state(gpu, "events", gpu)); }

int nvmlEventSetWait_v2(struct Events *set, struct Event *event, unsigned milliseconds) {
  const long xid = state(set->gpu, "xid", 0);
  if (!xid || set->was_delivered++) return TIMEOUT;
  return *event = (struct Event){set->gpu, 8, xid}, 0;
}
