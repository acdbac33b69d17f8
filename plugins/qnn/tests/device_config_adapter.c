/* Stands in front of Qualcomm's library REAL, for the prebuilt runtime of ExecuTorch 1.5. That was
 * built for an older SDK, whose device configuration has the SoC one word earlier. All else is
 * passed on. ExecuTorch 1.6 needs no adapter. */

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

typedef struct {
  uint32_t option;
  uint32_t *custom;
} Config;

typedef uint64_t (*DeviceCreate)(void *log, const Config **configs, void **device);

static DeviceCreate real_create;

static uint64_t create(void *log, const Config **configs, void **device) {
  uint32_t soc = configs[0]->custom[1], words[16] = {0, soc, soc};
  const Config config = {0, words}, *list[] = {&config, NULL};
  return real_create(log, list, device);
}

uint64_t QnnInterface_getProviders(void ***providers, uint32_t *count) {
  static void *copy[PROVIDER_WORDS], *list[] = {copy};
  uint64_t (*real)(void ***, uint32_t *) = dlsym(dlopen(REAL, RTLD_NOW), __func__);
  uint64_t status = real(providers, count);
  memcpy(copy, (*providers)[0], sizeof copy);
  real_create = copy[DEVICE_CREATE_WORD];
  copy[DEVICE_CREATE_WORD] = create;
  *providers = list;
  *count = 1;
  return status;
}
