/* Stands in front of Qualcomm's emulator, MOCK_REAL, as the library of a Snapdragon.
 *
 * MOCK_CHIP is the chip's number. MOCK_FAULT is "FUNCTION STATUS": that entry of the function table
 * returns the status, or crashes if it is 0. Calls that only a device makes go to the file MOCK_LOG.
 * The structs are declared here in C, apart from the plugin's ctypes, so that each checks the other.
 */

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEADER = 5, PLATFORM = 37, FREE_PLATFORM = 38, INFRASTRUCTURE = 39, DEVICE_CREATE = 40 };

#define LOG(...)                                 \
  do {                                           \
    FILE *file = fopen(getenv("MOCK_LOG"), "a"); \
    fprintf(file, __VA_ARGS__);                  \
    fclose(file);                                \
  } while (0)

static struct {
  uint32_t kind;
  struct { size_t vtcm; uint32_t soc; bool is_signed, compresses; uint32_t hexagon; } chip;
} extension = {0, {8, 0, true, true, 73}};
static struct {
  uint32_t version;
  struct { uint32_t id, type, core_count; void *cores, *extension; } v1;
} device = {1, {0, 0, 0, NULL, &extension}};
static struct {
  uint32_t version;
  struct { uint32_t count; void *devices; } v1;
} platform = {1, {1, &device}};

typedef struct { uint32_t applies, min, target, max; } Corners;
typedef struct {
  uint32_t option;
  union {
    struct {
      uint32_t id, sets_scaling, scales, mode, sets_latency, latency, sets_sleepless, sleepless;
      Corners bus, core;
    } dcvs;
    uint32_t polling;
  };
} PowerConfig;

static uint64_t create_id(uint32_t device, uint32_t core, uint32_t *id) { return *id = 7, 0; }

static uint64_t destroy_id(uint32_t id) {
  LOG("withdraw %u\n", id);
  return 0;
}

static uint64_t set_config(uint32_t id, const PowerConfig **configs) {
  for (const PowerConfig *c; (c = *configs); configs++) {
    if (c->option == 3) LOG("poll %u\n", c->polling);
    if (c->option == 1 && c->dcvs.id == id && c->dcvs.sets_scaling && c->dcvs.sets_latency &&
        c->dcvs.bus.applies && c->dcvs.core.applies && !c->dcvs.sets_sleepless)
      LOG("vote %u: scales %u, latency %u, bus %x, core %x\n", id, c->dcvs.scales, c->dcvs.latency,
          c->dcvs.bus.min, c->dcvs.core.max);
  }
  return 0;
}

static struct { uint32_t kind; void *functions[4]; } power = {0, {create_id, destroy_id, set_config}};
static uint64_t (*real_create)(void *log, void *configs, void **device);
static int fault_status;

static uint64_t get_power(void **found) { return *found = &power, 0; }
static uint64_t get_platform(void *log, void **found) { return *found = &platform, 0; }
static uint64_t succeed(void) { return 0; }

static uint64_t fail(void) {
  if (!fault_status) abort();
  return fault_status;
}

/* A device knows its own chip, but the emulator must be told. */
static uint64_t create_device(void *log, void *configs, void **device) {
  uint32_t words[16] = {0, 0, extension.chip.soc};
  struct { uint32_t option; void *custom; } config = {0, words};
  void *own[] = {&config, NULL};
  LOG("open %s, skeletons in %s\n", configs ? "another chip" : "this chip",
      getenv("ADSP_LIBRARY_PATH"));
  return real_create(log, configs ? configs : own, device);
}

uint64_t QnnInterface_getProviders(void ***providers, uint32_t *count) {
  static void *copy[HEADER + 49], *list[] = {copy}, **table = copy + HEADER;
  uint64_t (*real)(void ***, uint32_t *) = dlsym(dlopen(getenv("MOCK_REAL"), RTLD_NOW), __func__);
  uint64_t status = real(providers, count);
  int faulty;
  memcpy(copy, (*providers)[0], sizeof copy);
  extension.chip.soc = atoi(getenv("MOCK_CHIP"));
  real_create = table[DEVICE_CREATE];
  table[DEVICE_CREATE] = create_device;
  table[PLATFORM] = get_platform;
  table[FREE_PLATFORM] = succeed;
  table[INFRASTRUCTURE] = get_power;
  if (sscanf(getenv("MOCK_FAULT"), "%d %d", &faulty, &fault_status) == 2) table[faulty] = fail;
  *providers = list;
  *count = 1;
  return status;
}
