// The Objective-C side of device.h, for the files that are compiled with ARC.
//
// An exception does not drain an autorelease pool, so none is thrown inside one.
#pragma once

#import <Metal/Metal.h>

#include <map>
#include <string>

// Residency sets and math modes need the SDK of macOS 15 to build, and that system to run.
#define KAPITSA_SDK_15 (__MAC_OS_X_VERSION_MAX_ALLOWED >= 150000)

namespace kapitsa::metal {

struct BufferObject {
  id<MTLBuffer> buffer;
};

struct Kernel {
  id<MTLLibrary> library;
  id<MTLComputePipelineState> pipeline;  // nil until its first use
};

struct DeviceObjects {
  id<MTLDevice> device;
  std::map<std::string, Kernel, std::less<>> kernels;
  id residency;  // an MTLResidencySet, or nil
};

// On one line. Metal may fail without giving an error.
std::string message_of(NSError* error);

}  // namespace kapitsa::metal
