// The five functions of libascendcl.so that TileLang needs. A launch goes to torch_npu/runtime.py.
#include <stdint.h>
#include <string.h>

extern "C" {

int32_t mock_device;
void (*mock_launch)(const char* source, uint32_t blocks, uintptr_t stream, const void* arguments,
                    size_t size);

int32_t aclrtGetDevice(int32_t* device) {
  *device = mock_device;
  return 0;
}

int32_t aclrtBinaryLoadFromData(const char* data, size_t size, const void*, void** binary) {
  *binary = strndup(data, size);
  return 0;
}

int32_t aclrtBinaryGetFunction(char* binary, const char* name, void** function) {
  *function = binary;
  return strstr(binary, name) == nullptr;
}

int32_t aclrtBinaryUnLoad(void*) { return 0; }

int32_t aclrtLaunchKernelWithHostArgs(const char* function, uint32_t blocks, uintptr_t stream,
                                      const void*, const void* arguments, size_t size, void*,
                                      size_t) {
  mock_launch(function, blocks, stream, arguments, size);
  return 0;
}
}
