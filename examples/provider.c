// Runs the model from write_layer.py on Nibble's fastest device, through ONNX Runtime's C API.
//
// Arguments: the plugin, then the model. It needs the headers and the library of ONNX Runtime 1.24 or newer, such as
// those of conda-forge's package onnxruntime-cpp.

#include <math.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kHidden = 128 };

static const OrtApi* ort;

static void fail(const char* cause) {
  fprintf(stderr, "%s\n", cause);
  exit(1);
}

static void check(OrtStatus* status) {
  if (status) fail(ort->GetErrorMessage(status));
}

static const OrtEpDevice* find_device(const OrtEnv* env, const char* provider) {
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; i++) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), provider) == 0) return devices[i];
  }
  return NULL;
}

static OrtSession* open_session(OrtEnv* env, const char* model) {
  const OrtEpDevice* device = find_device(env, "NibbleCudaExecutionProvider");
  if (!device) device = find_device(env, "NibbleCpuExecutionProvider");
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, NULL, NULL, 0));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static void run(OrtSession* session) {
  float x[kHidden], *y;
  for (int i = 0; i < kHidden; i++) x[i] = sinf((float)i);
  const int64_t shape[] = {1, kHidden};
  const char *input_name = "x", *output_name = "y";
  OrtMemoryInfo* host;
  OrtValue *input, *output = NULL;
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
  check(ort->CreateTensorWithDataAsOrtValue(host, x, sizeof x, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->Run(session, NULL, &input_name, (const OrtValue* const*)&input, 1, &output_name, 1, &output));
  check(ort->GetTensorMutableData(output, (void**)&y));
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseMemoryInfo(host);
}

int main(int argc, char** argv) {
  if (argc != 3) fail("usage: provider PLUGIN MODEL");
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);  // ONNX Runtime reads it as it makes its environment.
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) fail("the ONNX Runtime library is older than its headers");
  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->RegisterExecutionProviderLibrary(env, "nibble", argv[1]));
  OrtSession* session = open_session(env, argv[2]);
  run(session);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
