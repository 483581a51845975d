// cuDNN's backend API, as far as it opens libraries: by bare name, and when a plan is built. Its heuristics list three
// engines without knobs, each of which needs one library.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { HEURISTICS = 4, PLAN = 5 };
enum { RESULTS = 202, CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, PLAN_CONFIG = 401, ENGINE_INDEX = 1301 };
enum { ENGINE_COUNT = 802 };
enum { REFUSED = 1, UNAVAILABLE = 2 };

typedef struct {
  int kind;
  int64_t engine;
} Descriptor;

static const char* NEEDS[] = {"libcudnn_engines_precompiled.so.9", "libcublasLt.so.13", "libnvrtc.so.13"};

long cudnnGetCudartVersion() { return 13000; }
long cudnnGetVersion() { return getenv("STAND_IN_CUDNN") ? atol(getenv("STAND_IN_CUDNN")) : 91900; }
int cudnnCreate(void** handle) { return 0; }

const char* cudnnGetErrorString(int status) {
  return status == REFUSED ? getenv("STAND_IN_REFUSAL") : "CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE";
}

int cudnnBackendCreateDescriptor(int kind, Descriptor** made) {
  *made = calloc(1, sizeof(Descriptor));
  (*made)->kind = kind;
  return 0;
}

int cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
  free(descriptor);
  return 0;
}

int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int type, int64_t count, Descriptor** values) {
  if (name == PLAN_CONFIG) descriptor->engine = values[0]->engine;
  return 0;
}

int cudnnBackendFinalize(Descriptor* descriptor) {
  if (descriptor->kind == HEURISTICS && getenv("STAND_IN_REFUSAL")) return REFUSED;
  return descriptor->kind == PLAN && !dlopen(NEEDS[descriptor->engine], RTLD_NOW) ? UNAVAILABLE : 0;
}

int cudnnBackendGetAttribute(Descriptor* descriptor, int name, int type, int64_t room, int64_t* count, void* values) {
  Descriptor** parts = values;
  *count = name == CONFIG_ENGINE || name == CONFIG_WORKSPACE || name == ENGINE_INDEX || name == ENGINE_COUNT;
  if (name == RESULTS) *count = 3;
  if (name == RESULTS)
    for (int index = 0; index < room && index < 3; ++index) parts[index]->engine = index;
  if (name == CONFIG_ENGINE) parts[0]->engine = descriptor->engine;
  if (name == ENGINE_INDEX) *(int64_t*)values = descriptor->engine;
  return 0;
}
