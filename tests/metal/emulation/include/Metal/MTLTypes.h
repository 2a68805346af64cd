// Metal's plain types, which the stand-in's C++ shares with the host's Objective-C++.
#pragma once

#include <cstdint>

using NSInteger = long;
using NSUInteger = unsigned long;
using CFTimeInterval = double;

struct MTLSize {
  NSUInteger width, height, depth;
};

inline MTLSize MTLSizeMake(NSUInteger width, NSUInteger height, NSUInteger depth) {
  return {width, height, depth};
}

enum MTLGPUFamily : NSInteger { MTLGPUFamilyApple7 = 1007 };
enum MTLLanguageVersion : NSUInteger { MTLLanguageVersion3_1 = 196609 };
enum MTLMathMode : NSInteger { MTLMathModeSafe = 0 };
enum MTLMathFloatingPointFunctions : NSInteger { MTLMathFloatingPointFunctionsPrecise = 1 };
enum MTLDispatchType : NSUInteger { MTLDispatchTypeConcurrent = 1 };
enum MTLCommandBufferStatus : NSUInteger {
  MTLCommandBufferStatusNotEnqueued = 0,
  MTLCommandBufferStatusCommitted = 2,
  MTLCommandBufferStatusCompleted = 4,
  MTLCommandBufferStatusError = 5,
};

// In C++, Apple's sets of options are integers.
using MTLResourceOptions = NSUInteger;
enum : MTLResourceOptions { MTLResourceStorageModeShared = 0 };
using MTLBarrierScope = NSUInteger;
enum : MTLBarrierScope { MTLBarrierScopeBuffers = 1 };
using MTLResourceUsage = NSUInteger;
enum : MTLResourceUsage { MTLResourceUsageRead = 1, MTLResourceUsageWrite = 2 };
