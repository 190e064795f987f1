// A CUDA driver that runs nothing. It reports each launch to a callback, if one is set.
// Every function that Triton links to is here, and returns 0 for success.

#include <stdint.h>

typedef void (*Callback)(const void* config, uint64_t function, void** parameters);

Callback on_launch;
static uint64_t functions;

int cuLaunchKernelEx(const void* config, uint64_t function, void** parameters, void** extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}

int cuModuleGetFunction(uint64_t* function, void* module, const char* name) {
  *function = ++functions;
  return 0;
}

int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
  *value = pointer;
  return 0;
}

// This is an H100's shared memory for one program, and it is above every other limit that Triton checks.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 227 << 10;
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute, uint64_t function) {
  *value = attribute == 0 ? 1024 : 0;  // Attribute 0 is the most threads that a program may have.
  return 0;
}

#define GIVES_A_HANDLE(name) \
  int name(uint64_t* handle) { return *handle = 1, 0; }
#define DOES_NOTHING(name) \
  int name(void) { return 0; }

GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_A_HANDLE(cuModuleLoadData)
DOES_NOTHING(cuCtxGetDevice)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuDeviceGet)
DOES_NOTHING(cuDriverGetVersion)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuGetErrorString)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuPointerGetAttributes)
DOES_NOTHING(cuStreamIsCapturing)
